#include "lib/jobs/steps/lack.hpp"

#include <algorithm>
#include <map>

#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/jobs/steps/parts.hpp"
#include "lib/jobs/steps/pointer.hpp"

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

/// Whether a family of per-rank files holds an optimizer's state, or all the weights that the step
/// has. A job cannot do without one of those, as it can without a rank's random state.
bool holds_shards(const Step& step, const std::string& family) {
  constexpr std::array<std::string_view, 2> kWords = {"optim", "optimizer"};
  if (has_word(family, kWords)) return true;
  return !names_training_state(family) && std::ranges::all_of(step.parts, [&](const Part& part) {
    return !part.may_hold_weights() || shown_family_of(part.name) == family;
  });
}

/// A job may have gone on with fewer ranks, so the step just before must have more files too.
std::optional<Finding> find_lost_shards(const Step& step, const PartMatch& match,
                                        const OpenPrevious& open_previous) {
  const auto are_fewer = [&](const CountMismatch& files) {
    return files.in_a < files.in_b && holds_shards(step, files.family);
  };
  if (std::ranges::none_of(match.mismatches, are_fewer)) return std::nullopt;
  const std::optional<Step> previous = open_previous();
  if (!previous) return std::nullopt;
  const std::vector<CountMismatch> since = match_parts(step, *previous).mismatches;
  const auto lost = std::ranges::find_if(since, are_fewer);
  if (lost == since.end()) return std::nullopt;
  return make_finding(
      Code::missing_part,
      {.file = as_reported(step, lost->family),
       .message = fmt::format("the step has {} of these per-rank files, and {} has {}", lost->in_a,
                              printable(name_of(previous->path)), lost->in_b)});
}

bool has_file(const Step& step, const std::string& name) {
  return std::ranges::count(step.files, name, &StepFile::name) > 0;
}

std::optional<std::string> index_of(const Part& part) {
  const auto index = std::ranges::find_if(part.files, [](const std::string& name) {
    return registry().first_with_role(name_of(name), FileRole::index) != nullptr;
  });
  return index != part.files.end() ? std::optional(name_of(*index)) : std::nullopt;
}

bool is_a_model(const Part& part) {
  if (part.location.format == nullptr) return false;
  const std::optional<WriteTraits> writes = part.location.format->traits().writes;
  return writes && writes->is_a_model;
}

/// Weights can be read without their index or config, but their own library will not load them.
std::vector<std::string> find_lost_model_files(const Step& step, const Step& sound,
                                               const PartPair& pair) {
  std::vector<std::string> names;
  if (pair.a->format != pair.b->format || !is_a_model(*pair.b)) return names;
  const std::optional<std::string> index = index_of(*pair.b);
  if (index && pair.a->files.size() > 1 && !index_of(*pair.a)) {
    names.push_back(pair.a->prefix + *index);
  }
  for (const std::string_view config : registry().conventions.model_configs) {
    const std::string name = pair.a->prefix + std::string(config);
    if (!has_file(sound, pair.b->prefix + std::string(config))) continue;
    if (!has_file(step, name)) names.push_back(name);
    break;
  }
  return names;
}

/// The name of the file by which a job finds the engine's checkpoint inside the step, if it works.
std::optional<std::string> working_pointer_in(const Step& step) {
  if (step.is_one_file) return std::nullopt;
  const std::optional<Pointer> pointer = read_pointer(step.folder);
  if (!pointer || !pointer->step || !has_file(step, pointer->name)) return std::nullopt;
  return pointer->name;
}

Finding lack_of(const Step& step, const std::string& name, std::string_view sound_name,
                std::string_view what) {
  return make_finding(
      Code::missing_part,
      {.file = as_reported(step, name),
       .message = fmt::format("{} has {}, and the step does not", sound_name, what)});
}

/// People put a config into a step in order to load it, and then the step just before lacks it too.
bool is_added_config(const Finding& lost, const Step& sound, const OpenPrevious& open_previous) {
  if (!is_named_as(registry().conventions.model_configs, lost.file.value_or(""))) return false;
  const std::optional<Step> previous = open_previous();
  if (!previous) return false;
  const std::vector<Finding> lost_before =
      find_lost_side_files(*previous, sound, match_parts(*previous, sound), "");
  return std::ranges::count(lost_before, lost.file, &Finding::file) > 0;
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

std::vector<Finding> find_lost_side_files(const Step& step, const Step& sound,
                                          const PartMatch& match, std::string_view sound_name) {
  std::vector<Finding> lost;
  for (const PartPair& pair : match.pairs) {
    if (!is_needed_to_resume(sound, *pair.b)) continue;
    for (const std::string& name : find_lost_model_files(step, sound, pair)) {
      lost.push_back(lack_of(step, name, sound_name, "this file, which the model needs to load"));
    }
  }
  if (const std::optional<std::string> name = working_pointer_in(sound);
      name && !working_pointer_in(step)) {
    lost.push_back(lack_of(step, *name, sound_name, "a pointer that leads to its checkpoint"));
  }
  if (const std::optional<std::string> name =
          first_not_in(last_files_of(sound), last_files_of(step))) {
    lost.push_back(lack_of(step, *name, sound_name, "this file, which is written last"));
  }
  return lost;
}

std::optional<Finding> find_lack(const Step& step, const Step& sound,
                                 const OpenPrevious& open_previous) {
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

  for (const PartPair& pair : match.pairs) {
    if (const std::optional<std::string> name = find_lost_kind_of_file(pair)) {
      return lack_of(step, *name, sound_name, "files of this kind");
    }
  }
  if (std::optional<Finding> lost = find_lost_shards(step, match, open_previous)) return lost;
  for (const Finding& lost : find_lost_side_files(step, sound, match, sound_name)) {
    if (!is_added_config(lost, sound, open_previous)) return lost;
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
