#include "lib/jobs/steps/lack.hpp"

#include <algorithm>
#include <map>

#include "lib/format/registry.hpp"
#include "lib/jobs/steps/matching.hpp"
#include "lib/jobs/steps/parts.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

/// A name for each family of files.
using Families = std::map<std::string, std::string>;

Families last_files_of(const Step& step) {
  Families names;
  for (const StepFile& file : step.files) {
    if (is_named_as(registry().conventions.last_written_files, file.name)) {
      names.emplace(family_of(file.name), file.name);
    }
  }
  return names;
}

Families families_in(const Part& part) {
  Families names;
  for (const std::string& name : part.files) names.emplace(family_of(name_of(name)), name_of(name));
  return names;
}

std::optional<std::string> first_not_in(const Families& wanted, const Families& present) {
  for (const auto& [family, name] : wanted) {
    if (!present.contains(family)) return name;
  }
  return std::nullopt;
}

/// Rank files have no index. Without their optimizer's files they look like a smaller checkpoint,
/// or like one plain file.
std::optional<std::string> find_lost_kind_of_file(const PartPair& pair) {
  const bool is_alike = pair.a->format == pair.b->format || pair.a->is_one_file;
  if (!pair.b->is_locked_to_ranks() || !is_alike) return std::nullopt;
  const std::optional<std::string> name = first_not_in(families_in(*pair.b), families_in(*pair.a));
  return name ? std::optional(pair.a->prefix + *name) : std::nullopt;
}

bool is_needed_to_resume(const Step& step, const Part& part) {
  return step.main() == nullptr || part.is_main || part.kind != PartKind::ordinary ||
         part.is_locked_to_ranks() || names_training_state(part.name);
}

}  // namespace

std::optional<Finding> find_empty_part(const Step& step, const Step& sound) {
  for (const Part* part : match_parts(step, sound).only_in_b) {
    if (std::ranges::count(step.empty_folders, part->name) == 0) continue;
    return make_finding(Code::missing_metadata, {.file = as_reported(step, part->name),
                                                 .message = "the folder holds no files"});
  }
  return std::nullopt;
}

std::optional<Finding> find_lack(const Step& step, const Step& sound,
                                 const std::function<std::optional<Step>()>& open_previous) {
  PartMatch match = match_parts(step, sound);
  const auto is_extra = [&](const Part* part) { return !is_needed_to_resume(sound, *part); };
  if (std::ranges::any_of(match.only_in_b, is_extra)) {
    if (const std::optional<Step> previous = open_previous()) {
      const std::vector<const Part*> given_up = match_parts(*previous, sound).only_in_b;
      std::erase_if(match.only_in_b, [&](const Part* part) {
        return is_extra(part) && std::ranges::count(given_up, part) > 0;
      });
    }
  }
  const std::string sound_name = printable(name_of(sound.path));
  for (const Finding& missing : find_missing_parts(step, match, sound_name)) {
    if (missing.severity == Severity::error) return missing;
  }

  const auto lacking = [&](const std::string& name, std::string_view what) {
    return make_finding(
        Code::missing_part,
        {.file = as_reported(step, name),
         .message = fmt::format("{} has {}, and the step does not", sound_name, what)});
  };
  for (const PartPair& pair : match.pairs) {
    if (const std::optional<std::string> name = find_lost_kind_of_file(pair)) {
      return lacking(*name, "files of this kind");
    }
  }
  if (const std::optional<std::string> name =
          first_not_in(last_files_of(sound), last_files_of(step))) {
    return lacking(*name, "this file, which is written last");
  }
  return std::nullopt;
}

bool is_start_of(const Step& step, const Step& sound) {
  Families families;
  for (const StepFile& file : sound.files) families.emplace(family_of(file.name), file.name);
  return std::ranges::all_of(step.files, [&](const StepFile& file) {
    return is_hidden(file.name) || families.contains(family_of(file.name));
  });
}

}  // namespace shardkit
