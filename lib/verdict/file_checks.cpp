#include <algorithm>
#include <map>
#include <set>

#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/io/tree.hpp"
#include "lib/verdict/checks.hpp"

namespace shardkit {
namespace {

void check_piece_numbers(const Inventory& step, Findings& findings) {
  // By the pieces' name with `*` for their numbers, then by the place of a number in the name.
  std::map<std::string, std::map<size_t, std::set<int64_t>>> ranks;
  for (const Part& part : step.parts) {
    std::string folder;
    for (const std::string& name : split(part.name, '/')) {
      const Name piece(name);
      if (frameworks().says(Named::piece, piece) != nullptr &&
          frameworks().says(Named::sparse_piece, piece) == nullptr) {
        const std::string series = piece.shown_series();
        const std::vector<int64_t> numbers = piece.values();
        for (size_t i = 0; i < numbers.size(); ++i) ranks[folder + series][i].insert(numbers[i]);
      }
      folder += name + "/";
    }
  }
  for (const auto& [series, by_place] : ranks) {
    for (const auto& [place, numbers] : by_place) {
      const std::optional<int64_t> hole = first_hole(numbers);
      if (!hole) continue;
      findings.add(
          make_finding(Code::missing_file,
                       {.file = series,
                        .message = fmt::format("there is a piece for rank {}, but none for rank {}",
                                               *numbers.rbegin(), *hole)}));
    }
  }
}

void check_rank_numbers(const Inventory& step, StepFindings& result) {
  std::map<std::string, std::set<int64_t>> ranks;
  for (const Part& part : step.parts) {
    if (part.kind != PartKind::per_rank) continue;
    if (const std::optional<RankInName> rank = frameworks().rank_of_file(part.name)) {
      ranks[rank->series].insert(rank->rank);
    }
  }
  for (const auto& [series, numbers] : ranks) {
    const std::optional<int64_t> hole = first_hole(numbers);
    if (!hole) continue;
    const Finding lost =
        make_finding(Code::rank_hole,
                     {.file = series,
                      .message = fmt::format("there is a file for rank {}, but none for rank {}",
                                             *numbers.rbegin(), *hole)});
    result.findings.add(lost);
    if (!result.lost_rank_file) result.lost_rank_file = lost;
  }
}

/// Epochs and folds are counted in the same words as shards, but not with so many leading zeros.
bool is_counted_shard(const Name& name) {
  if (frameworks().says(Named::counted, name) == nullptr || frameworks().counts_steps(name) ||
      name.numbers().empty()) {
    return false;
  }
  return name.text().compare(name.numbers().back().begin, 2, "00") == 0;
}

/// A part with an index checks its own files, so this is for those that lie loose.
void check_counted_files(const Inventory& step, Findings& findings) {
  std::map<std::string, std::vector<int64_t>> counts_by_series;
  for (const Part& part : step.parts) {
    const Name name(name_of(part.name));
    if (!part.is_one_file || !is_counted_shard(name)) continue;
    counts_by_series[part.prefix + name.shown_series()].push_back(name.values().back());
  }
  for (const auto& [series, counts] : counts_by_series) {
    const int64_t wanted = std::ranges::min(counts);
    if (std::ssize(counts) >= wanted) continue;
    findings.add(make_finding(
        Code::missing_file,
        {.file = series,
         .message = fmt::format("the step has {} of the {} files that their names count",
                                counts.size(), wanted)}));
  }
}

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
  try {
    // A log may grow while the step is read, and that is no change to the step.
    std::optional<std::string> text =
        step.folder.store().read_head(step.folder.path_of(file.name), limits::kJsonBytes);
    if (!text) return add(Code::unread, "it has vanished");
    if (std::optional<std::string> fault = find_json_fault(std::move(*text))) {
      add(Code::bad_metadata, std::move(*fault));
    }
  } catch (const Error& error) {
    add(Code::unread, error.what());
  }
}

void check_files(const Inventory& step, StepFindings& result) {
  Findings& findings = result.findings;
  if (step.is_one_file) return;
  check_piece_numbers(step, findings);
  check_rank_numbers(step, result);
  check_counted_files(step, findings);
  check_pipeline(step, findings);
  check_companions(step, findings);
  if (!step.parts.empty() && std::ranges::none_of(step.parts, &Part::may_hold_weights)) {
    findings.add(make_finding(
        Code::no_data,
        {.message =
             "by their names, all of its parts are training state, and none has the weights"}));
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
