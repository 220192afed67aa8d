// What the names of a step's files, and its JSON files, show to be missing or broken.
#include <algorithm>
#include <map>

#include "lib/base/json.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/io/tree.hpp"
#include "lib/verdict/checks.hpp"

namespace shardkit {
namespace {

/// A pipeline may be shared without one of its models, for the user to supply, so this is no
/// damage.
void check_pipeline(const Inventory& step, Findings& findings) {
  const auto is_index = [&](const FileInfo& item) {
    return frameworks().says(Named::pipeline_index, item.name) != nullptr;
  };
  if (std::ranges::none_of(step.folder.listing(), is_index)) return;
  for (const StepFile& config : step.files) {
    const std::string folder = parent_of(config.name);
    const bool is_one_deep = std::ranges::count(config.name, '/') == 1;
    if (!is_one_deep || frameworks().says(Named::config, config.name) == nullptr) continue;
    const auto holds_weights = [&](const StepFile& file) {
      return file.role != StepFile::Role::side && file.name.starts_with(folder + "/");
    };
    if (std::ranges::any_of(step.files, holds_weights)) continue;
    findings.add(as_warning(
        make_finding(Code::missing_part,
                     {.file = folder, .message = "it has a model's config, but no weights"})));
  }
}

void check_companions(const Inventory& step, Findings& findings) {
  for (const Part& part : step.parts) {
    for (const Companion& companion : frameworks().companions) {
      if (part.location.file != companion.file || part.location.folder.has_file(companion.needs)) {
        continue;
      }
      findings.add(make_finding(
          Code::missing_file,
          {.file = part.prefix + companion.needs,
           .message = fmt::format("the file is missing, and {} is of no use without it",
                                  companion.file)}));
    }
  }
}

/// People delete an engine's checkpoint to save space and keep the weights, so this is no damage.
void check_own_pointer(const Inventory& step, Findings& findings) {
  const std::vector<Pointer> pointers = read_pointers(step.folder);
  if (pointers.empty() || pointers[0].step) return;
  findings.add(as_warning(make_finding(
      Code::missing_part, {.file = pointers[0].name,
                           .message = fmt::format("it names {}, which is not there",
                                                  quote(shorten(pointers[0].tag, 60)))})));
}

bool is_json_to_check(const StepFile& file) {
  // Editors keep JSON with comments in hidden folders, and macOS a file's attributes under "._".
  const std::string name = name_of(file.name);
  const std::string folder = file.name.substr(0, file.name.size() - name.size());
  return file.role != StepFile::Role::in_part && name.ends_with(".json") && !is_hidden(folder) &&
         !name.starts_with("._");
}

}  // namespace

void check_json_file(const Inventory& step, const StepFile& file, Findings& findings) {
  if (!is_json_to_check(file)) return;
  const auto add = [&](Code code, std::string message) {
    findings.add(make_finding(code, {.file = file.name, .message = std::move(message)}));
  };
  if (file.size > limits::kJsonBytes) {
    return add(Code::unread, "it is too large to be checked as JSON");
  }
  // A log may grow while the step is read, and that is no change to the step.
  const std::string path = step.folder.path_of(file.name);
  std::optional<std::string> text = step.folder.store().read_head(path, limits::kJsonBytes);
  if (!text) throw_vanished(path);
  if (std::optional<std::string> fault = find_json_fault(std::move(*text))) {
    add(Code::bad_metadata, std::move(*fault));
  }
}

std::vector<Finding> find_unmet_requirements(const Inventory& step) {
  if (step.is_one_file) return {};
  // By folder: one name of each series of the files and folders directly in it.
  std::map<std::string, std::map<std::string, Name>> folders;
  for (const StepFile& file : step.files) {
    std::string folder;
    for (const std::string& text : split(file.name, '/')) {
      const Name name(text);
      folders[folder].try_emplace(name.series(), name);
      folder += text + "/";
    }
  }
  std::vector<Finding> unmet;
  for (const auto& folder : folders) {
    const auto is_there = [&](const std::string& pattern) {
      return std::ranges::any_of(folder.second,
                                 [&](const auto& one) { return one.second.matches(pattern); });
    };
    for (const Requirement& rule : frameworks().requirements) {
      const std::string file = folder.first + rule.any_of[0];
      if (!std::ranges::all_of(rule.beside, is_there) ||
          std::ranges::any_of(rule.any_of, is_there) ||
          std::ranges::count(unmet, file, &Finding::file) > 0) {
        continue;
      }
      unmet.push_back(make_finding(
          Code::missing_part,
          {.file = file,
           .message = fmt::format("the file is missing, and {} needs it in order to resume",
                                  rule.profile->name)}));
    }
  }
  return unmet;
}

void check_files(const Inventory& step, Findings& findings) {
  if (step.is_one_file) return;
  check_numbering(step, step.parts, findings);
  check_pipeline(step, findings);
  check_companions(step, findings);
  check_listed_paths(step, findings);
  // People delete training state to save space and keep the weights, so its lack is no damage.
  for (const Finding& unmet : find_unmet_requirements(step)) findings.add(as_warning(unmet));
  for (const StepFile& file : step.files) {
    // An empty JSON file is reported as broken JSON.
    if (file.size > 0 || file.role != StepFile::Role::side || is_json_to_check(file) ||
        frameworks().says(Named::state_file, file.name) == nullptr || !step.is_needed(file.name)) {
      continue;
    }
    findings.add(make_finding(Code::truncated_file, {.file = file.name, .message = "it is empty"}));
  }
  check_own_pointer(step, findings);
  if (step.cut_short) findings.add(*step.cut_short);
  for (const std::string& name : step.empty_folders) {
    if (frameworks().says_training_state(name_of(name)) == nullptr) continue;
    findings.add(
        make_finding(Code::no_data, {.file = name, .message = "the folder holds no files"}));
  }
}

}  // namespace shardkit
