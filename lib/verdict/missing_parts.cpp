#include "lib/verdict/missing_parts.hpp"

#include <algorithm>
#include <map>

#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/io/tree.hpp"

namespace shardkit {
namespace {

/// One name for each series of files.
using NamesBySeries = std::map<std::string, std::string>;

template <class Test>
NamesBySeries files_where(const Inventory& step, const Test& test) {
  NamesBySeries names;
  for (const StepFile& file : step.files) {
    if (test(file)) names.emplace(Name(file.name).series(), file.name);
  }
  return names;
}

NamesBySeries all_files_of(const Inventory& step) {
  return files_where(step, [](const StepFile&) { return true; });
}

std::optional<std::string> first_not_in(const NamesBySeries& wanted, const NamesBySeries& present) {
  for (const auto& [series, name] : wanted) {
    if (!present.contains(series)) return name;
  }
  return std::nullopt;
}

NamesBySeries series_in(const Part& part) {
  NamesBySeries names;
  for (const std::string& file : part.files) {
    names.emplace(Name(name_of(file)).series(), name_of(file));
  }
  return names;
}

/// Rank files have no index. Without their optimizer's files they look like a smaller checkpoint,
/// or like one plain file.
std::optional<std::string> find_lost_kind_of_file(const PartPair& pair) {
  const bool is_alike = pair.a->format == pair.b->format || pair.a->is_one_file;
  if (!pair.b->is_locked_to_ranks() || !is_alike) return std::nullopt;
  const std::optional<std::string> name = first_not_in(series_in(*pair.b), series_in(*pair.a));
  return name ? std::optional(pair.a->prefix + *name) : std::nullopt;
}

std::optional<std::string> index_of(const Part& part) {
  const auto index = std::ranges::find_if(part.files, [](const std::string& name) {
    return registry().first_with_role(name_of(name), FileRole::index) != nullptr;
  });
  return index != part.files.end() ? std::optional(name_of(*index)) : std::nullopt;
}

/// Weights can be read without their index or config, but their own library will not load them.
std::vector<std::string> find_lost_model_files(const Inventory& step, const Inventory& sound,
                                               const PartPair& pair) {
  std::vector<std::string> names;
  if (pair.a->format != pair.b->format || !is_a_model(*pair.b->location.format)) return names;
  const std::optional<std::string> index = index_of(*pair.b);
  if (index && pair.a->files.size() > 1 && !index_of(*pair.a)) {
    names.push_back(pair.a->prefix + *index);
  }
  for (const std::string& config : frameworks().patterns(Named::config)) {
    if (sound.find_file(pair.b->prefix + config) == nullptr) continue;
    if (step.find_file(pair.a->prefix + config) == nullptr) {
      names.push_back(pair.a->prefix + config);
    }
    break;
  }
  return names;
}

/// The name of the file by which a job finds the engine's checkpoint inside the step, if it works.
std::optional<std::string> working_pointer_in(const Inventory& step) {
  if (step.is_one_file) return std::nullopt;
  const std::vector<Pointer> pointers = read_pointers(step.folder);
  const bool works =
      !pointers.empty() && pointers[0].step && step.folder.has_file(pointers[0].name);
  return works ? std::optional(pointers[0].name) : std::nullopt;
}

/// A marker in a folder that has none of the job's parts is that of some other job.
bool is_end_marker(const Inventory& step, const StepFile& file) {
  if (frameworks().says(Named::marker, file.name) == nullptr) return false;
  const std::string folder = file.name.substr(0, file.name.size() - name_of(file.name).size());
  return folder.empty() || std::ranges::any_of(step.parts, [&](const Part& part) {
           return part.role != PartRole::further && !part.is_one_file &&
                  part.prefix.starts_with(folder) && !is_by_product(part.name);
         });
}

Finding missing_file(const std::string& name, std::string_view sound_name, std::string_view what) {
  return make_finding(
      Code::missing_part,
      {.file = name, .message = fmt::format("{} has {}, and the step does not", sound_name, what)});
}

}  // namespace

std::vector<Finding> find_missing_parts(const PartMatch& match, std::string_view reference_name) {
  std::vector<Finding> missing;
  for (const Part* part : match.only_in_b) {
    missing.push_back(make_finding(
        Code::missing_part,
        {.file = part->label(),
         .message = fmt::format("{} has this part, and the step does not", reference_name)}));
  }
  for (const CountMismatch& mismatch : match.mismatches) {
    const bool are_pieces = mismatch.kind == PartKind::piece;
    missing.push_back(make_finding(
        Code::missing_part,
        {.file = mismatch.series,
         .message = fmt::format("the step has {} of these {}, and {} has {}", mismatch.in_a,
                                are_pieces ? "model-parallel pieces" : "per-rank files",
                                reference_name, mismatch.in_b)}));
    if (!are_pieces) missing.back().severity = Severity::warning;
  }
  return missing;
}

std::optional<Finding> find_lost_rank_files(const PartMatch& match, std::string_view sound_name) {
  for (const PartPair& pair : match.pairs) {
    if (const std::optional<std::string> name = find_lost_kind_of_file(pair)) {
      return missing_file(*name, sound_name, "files of this kind");
    }
  }
  return std::nullopt;
}

std::vector<Finding> find_lost_side_files(const Inventory& step, const Inventory& sound,
                                          const PartMatch& match, std::string_view sound_name) {
  std::vector<Finding> lost;
  for (const PartPair& pair : match.pairs) {
    if (pair.b->role == PartRole::further || is_by_product(pair.b->name)) continue;
    for (const std::string& name : find_lost_model_files(step, sound, pair)) {
      lost.push_back(missing_file(name, sound_name, "this file, which the model needs to load"));
    }
  }
  if (const std::optional<std::string> name = working_pointer_in(sound);
      name && !working_pointer_in(step)) {
    lost.push_back(missing_file(*name, sound_name, "a pointer that leads to its checkpoint"));
  }
  const auto is_state = [&](const StepFile& file) { return is_loose_state(sound, file); };
  if (const auto name = first_not_in(files_where(sound, is_state), all_files_of(step))) {
    lost.push_back(missing_file(*name, sound_name, "this file of training state"));
  }
  return lost;
}

std::vector<Finding> find_lost_markers(const Inventory& step, const Inventory& sound,
                                       std::string_view sound_name) {
  const NamesBySeries present = all_files_of(step);
  std::vector<Finding> lost;
  const auto is_marker = [&](const StepFile& file) { return is_end_marker(sound, file); };
  for (const auto& [series, name] : files_where(sound, is_marker)) {
    if (present.contains(series)) continue;
    lost.push_back(missing_file(name, sound_name, "this file, which is written last"));
  }
  return lost;
}

bool has_end_marker(const Inventory& step) {
  return !step.is_one_file && has_end_marker(step.folder);
}

bool has_end_marker(const Folder& step) {
  return std::ranges::any_of(step.listing(), [](const FileInfo& item) {
    return !item.is_folder && frameworks().says(Named::marker, item.name) != nullptr;
  });
}

bool is_loose_state(const Inventory& step, const StepFile& file) {
  return file.part.empty() && frameworks().says(Named::state_file, file.name) != nullptr &&
         frameworks().says(Named::marker, file.name) == nullptr && !is_by_product(file.name) &&
         (step.is_needed(file.name) || frameworks().says_training_state(file.name) != nullptr);
}

bool is_by_product(std::string_view path) {
  return frameworks().says_of_any(Named::by_product, path) != nullptr;
}

bool is_start_of(const Inventory& step, const Inventory& sound) {
  const NamesBySeries known = all_files_of(sound);
  return std::ranges::all_of(step.files, [&](const StepFile& file) {
    return is_hidden(file.name) || known.contains(Name(file.name).series());
  });
}

}  // namespace shardkit
