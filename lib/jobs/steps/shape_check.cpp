#include "lib/jobs/steps/shape_check.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/check/json_syntax.hpp"
#include "lib/format/registry.hpp"
#include "lib/io/site.hpp"
#include "lib/jobs/rank_keys.hpp"
#include "lib/jobs/steps/names.hpp"
#include "lib/jobs/steps/parts.hpp"
#include "lib/jobs/steps/pointer.hpp"

namespace shardkit {
namespace {

/// The lowest number from 0 that `numbers` skips; nothing if it skips none.
std::optional<int64_t> first_hole(const std::set<int64_t>& numbers) {
  int64_t expected = 0;
  for (const int64_t number : numbers) {
    if (number != expected) return expected;
    ++expected;
  }
  return std::nullopt;
}

void check_piece_numbers(const Step& step, Findings& findings) {
  // By the pieces' name with `*` for their numbers, then by the place of a number in the name.
  std::map<std::string, std::map<size_t, std::set<int64_t>>> ranks;
  for (const Part& part : step.parts) {
    std::string folder;
    for (const std::string& name : split(part.name, '/')) {
      const PiecePattern* pattern = piece_pattern_of(name);
      if (pattern != nullptr && pattern->counts_ranks) {
        const std::string family = shown_family_of(name);
        const std::vector<int64_t> numbers = numbers_in(name);
        for (size_t i = 0; i < numbers.size(); ++i) ranks[folder + family][i].insert(numbers[i]);
      }
      folder += name + "/";
    }
  }
  for (const auto& [family, by_place] : ranks) {
    for (const auto& [place, numbers] : by_place) {
      const std::optional<int64_t> hole = first_hole(numbers);
      if (!hole) continue;
      findings.add(
          make_finding(Code::missing_file,
                       {.file = as_reported(step, family),
                        .message = fmt::format("there is a piece for rank {}, but none for rank {}",
                                               *numbers.rbegin(), *hole)}));
    }
  }
}

void check_rank_numbers(const Step& step, Findings& findings) {
  std::map<std::string, std::set<int64_t>> ranks;
  for (const Part& part : step.parts) {
    if (part.kind != PartKind::per_rank) continue;
    if (const std::optional<RankInKey> rank = find_rank_in_file_name(part.name)) {
      ranks[rank->family].insert(rank->rank);
    }
  }
  for (const auto& [family, numbers] : ranks) {
    const std::optional<int64_t> hole = first_hole(numbers);
    if (!hole) continue;
    findings.add(
        make_finding(Code::rank_hole,
                     {.file = as_reported(step, family),
                      .message = fmt::format("there is a file for rank {}, but none for rank {}",
                                             *numbers.rbegin(), *hole)}));
  }
}

/// Epochs and folds are counted in the same words as shards, but not with so many leading zeros.
bool is_counted_shard(const std::string& name) {
  return is_named_as(registry().conventions.counted_files, name) && !counts_steps(name) &&
         name.find("-of-00") != std::string::npos;
}

/// A part with an index checks its own files, so this is for those that lie loose.
void check_counted_files(const Step& step, Findings& findings) {
  std::map<std::string, std::vector<int64_t>> counts_by_family;
  for (const Part& part : step.parts) {
    const std::string name = name_of(part.name);
    if (!part.is_one_file || !is_counted_shard(name)) continue;
    counts_by_family[part.prefix + shown_family_of(name)].push_back(numbers_in(name).back());
  }
  for (const auto& [family, counts] : counts_by_family) {
    const int64_t wanted = std::ranges::min(counts);
    if (std::ssize(counts) >= wanted) continue;
    findings.add(make_finding(
        Code::missing_file,
        {.file = as_reported(step, family),
         .message = fmt::format("the step has {} of the {} files that their names count",
                                counts.size(), wanted)}));
  }
}

/// A pipeline may be shared without one of its models, for the user to supply, so this is no
/// damage.
void check_pipeline(const Step& step, Findings& findings) {
  const Conventions& conventions = registry().conventions;
  const auto is_index = [&](const FileInfo& item) {
    return is_named_as(conventions.pipeline_indexes, item.name);
  };
  if (std::ranges::none_of(step.folder.listing(), is_index)) return;
  for (const StepFile& config : step.files) {
    const std::string folder = parent_of(config.name);
    const bool is_one_deep = std::ranges::count(config.name, '/') == 1;
    if (!is_one_deep || !is_named_as(conventions.model_configs, config.name)) continue;
    const auto is_inside = [&](const auto& one) {
      return (one.name + "/").starts_with(folder + "/");
    };
    if (std::ranges::any_of(step.parts, is_inside) || std::ranges::any_of(step.unread, is_inside)) {
      continue;
    }
    Finding warning = make_finding(
        Code::missing_part,
        {.file = as_reported(step, folder), .message = "it has a model's config, but no weights"});
    warning.severity = Severity::warning;
    findings.add(std::move(warning));
  }
}

void check_companions(const Step& step, Findings& findings) {
  for (const Part& part : step.parts) {
    for (const Companion& companion : registry().conventions.companions) {
      if (part.location.file != companion.file || part.location.folder.has_file(companion.needs)) {
        continue;
      }
      findings.add(make_finding(
          Code::missing_file,
          {.file = as_reported(step, part.prefix + std::string(companion.needs)),
           .message = fmt::format("the file is missing, and {} is of no use without it",
                                  companion.file)}));
    }
  }
}

/// People delete an engine's checkpoint to save space and keep the weights, so this is no damage.
void check_own_pointer(const Step& step, Findings& findings) {
  const std::optional<Pointer> pointer = read_pointer(step.folder);
  if (!pointer || pointer->step) return;
  Finding warning =
      make_finding(Code::missing_part, {.file = as_reported(step, pointer->name),
                                        .message = fmt::format("it names {}, which is not there",
                                                               quote(shorten(pointer->tag, 60)))});
  warning.severity = Severity::warning;
  findings.add(std::move(warning));
}

/// A target that is filled in place gets its entries one at a time, under this mark.
void check_own_commit(const Step& step, Findings& findings) {
  const bool has_staging =
      std::ranges::count(step.folder.listing(), kInnerStaging, &FileInfo::name) > 0;
  const std::string mark = fmt::format("{}/commit", kInnerStaging);
  if (!has_staging || !step.folder.store().stat(step.folder.path_of(mark))) return;
  findings.add(make_finding(
      Code::missing_metadata,
      {.file = as_reported(step, mark),
       .message =
           "a run of shardkit is still moving its output into this folder, or died while it did"}));
}

bool is_json_to_check(const StepFile& file) {
  // Editors keep JSON with comments in hidden folders, and macOS a file's attributes under "._".
  const std::string name = name_of(file.name);
  const std::string folder = file.name.substr(0, file.name.size() - name.size());
  return !file.is_in_part && name.ends_with(".json") && !is_hidden(folder) &&
         !name.starts_with("._");
}

}  // namespace

void check_json_file(const Step& step, const StepFile& file, Findings& findings) {
  if (!is_json_to_check(file)) return;
  const auto add = [&](Code code, std::string message) {
    findings.add(
        make_finding(code, {.file = as_reported(step, file.name), .message = std::move(message)}));
  };
  if (file.size > limits::kJsonBytes) {
    return add(Code::unread, "it is too large to be checked as JSON");
  }
  try {
    // A log may grow while the step is read, and that is no change to the step.
    std::optional<std::string> text =
        step.folder.store().glance(step.folder.path_of(file.name), limits::kJsonBytes);
    if (!text) return add(Code::unread, "it has vanished");
    if (std::optional<std::string> fault = find_json_fault(std::move(*text))) {
      add(Code::bad_metadata, std::move(*fault));
    }
  } catch (const Error& error) {
    add(Code::unread, error.what());
  }
}

void check_step_shape(const Step& step, Findings& findings) {
  for (const Finding& warning : unread_warnings(step)) findings.add(warning);
  if (step.is_one_file) return;
  check_piece_numbers(step, findings);
  check_rank_numbers(step, findings);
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
  check_own_commit(step, findings);
  for (const std::string& name : step.empty_folders) {
    if (!names_training_state(name_of(name))) continue;
    findings.add(make_finding(
        Code::no_data, {.file = as_reported(step, name), .message = "the folder holds no files"}));
  }
  // A rank's own JSON file belongs to its part, whose reader only sees that it is there.
  std::set<std::string_view> of_ranks;
  for (const Part& part : step.parts) {
    if (part.is_locked_to_ranks()) of_ranks.insert(part.files.begin(), part.files.end());
  }
  for (StepFile file : step.files) {
    if (of_ranks.contains(file.name)) file.is_in_part = false;
    check_json_file(step, file, findings);
  }
}

}  // namespace shardkit
