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

NamesBySeries series_in(const Part& part) {
  NamesBySeries names;
  for (const std::string& file : part.files) {
    names.emplace(Name(name_of(file)).series(), name_of(file));
  }
  return names;
}

std::optional<std::string> first_not_in(const NamesBySeries& wanted, const NamesBySeries& present) {
  for (const auto& [series, name] : wanted) {
    if (!present.contains(series)) return name;
  }
  return std::nullopt;
}

/// Rank files have no index. Without their optimizer's files they look like a smaller checkpoint,
/// or like one plain file.
std::optional<std::string> find_lost_kind_of_file(const PartPair& pair) {
  const bool is_alike = pair.a->format == pair.b->format || pair.a->is_one_file;
  if (!pair.b->is_locked_to_ranks() || !is_alike) return std::nullopt;
  const std::optional<std::string> name = first_not_in(series_in(*pair.b), series_in(*pair.a));
  return name ? std::optional(pair.a->prefix + *name) : std::nullopt;
}

bool is_needed_to_resume(const Part& part) {
  return part.role != PartRole::further || part.kind != PartKind::ordinary ||
         part.is_locked_to_ranks();
}

/// Whether a series of per-rank files holds an optimizer's state, or all the weights that the step
/// has. A job cannot do without one of those, as it can without a rank's random state.
bool holds_shards(const Inventory& step, const std::string& series) {
  if (frameworks().has_word(WordList::optimizer, Name(series))) return true;
  return frameworks().says_training_state(series) == nullptr &&
         std::ranges::all_of(step.parts, [&](const Part& part) {
           return !part.may_hold_weights() || Name(part.name).shown_series() == series;
         });
}

/// A job may have gone on with fewer ranks, so the step just before must have more files too.
std::optional<Finding> find_lost_shards(const Inventory& step, const PartMatch& match,
                                        const OpenPrevious& open_previous) {
  const auto are_fewer = [&](const CountMismatch& files) {
    return files.in_a < files.in_b && holds_shards(step, files.series);
  };
  if (std::ranges::none_of(match.mismatches, are_fewer)) return std::nullopt;
  const std::optional<Inventory> previous = open_previous();
  if (!previous) return std::nullopt;
  const std::vector<CountMismatch> since = match_parts(step, *previous).mismatches;
  const auto lost = std::ranges::find_if(since, are_fewer);
  if (lost == since.end()) return std::nullopt;
  return make_finding(
      Code::missing_part,
      {.file = lost->series,
       .message = fmt::format("the step has {} of these per-rank files, and {} has {}", lost->in_a,
                              printable(name_of(previous->path)), lost->in_b)});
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

Finding missing_file(const std::string& name, std::string_view sound_name, std::string_view what) {
  return make_finding(
      Code::missing_part,
      {.file = name, .message = fmt::format("{} has {}, and the step does not", sound_name, what)});
}

/// People put a config into a step in order to load it, and then the step just before lacks it too.
bool is_added_config(const Finding& lost, const Inventory& sound,
                     const OpenPrevious& open_previous) {
  if (frameworks().says(Named::config, lost.file.value_or("")) == nullptr) return false;
  const std::optional<Inventory> previous = open_previous();
  if (!previous) return false;
  const std::vector<Finding> lost_before =
      find_lost_side_files(*previous, sound, match_parts(*previous, sound), "");
  return std::ranges::count(lost_before, lost.file, &Finding::file) > 0;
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

std::optional<Finding> find_empty_part(const Inventory& step, const Inventory& sound) {
  for (const Part* part : match_parts(step, sound).only_in_b) {
    if (std::ranges::count(step.empty_folders, part->name) == 0) continue;
    return make_finding(Code::missing_metadata,
                        {.file = part->name, .message = "the folder holds no files"});
  }
  return std::nullopt;
}

std::vector<Finding> find_lost_side_files(const Inventory& step, const Inventory& sound,
                                          const PartMatch& match, std::string_view sound_name) {
  std::vector<Finding> lost;
  for (const PartPair& pair : match.pairs) {
    if (!is_needed_to_resume(*pair.b)) continue;
    for (const std::string& name : find_lost_model_files(step, sound, pair)) {
      lost.push_back(missing_file(name, sound_name, "this file, which the model needs to load"));
    }
  }
  if (const std::optional<std::string> name = working_pointer_in(sound);
      name && !working_pointer_in(step)) {
    lost.push_back(missing_file(*name, sound_name, "a pointer that leads to its checkpoint"));
  }
  const NamesBySeries present = all_files_of(step);
  const auto require = [&](const auto& is_required, std::string_view what) {
    if (const auto name = first_not_in(files_where(sound, is_required), present)) {
      lost.push_back(missing_file(*name, sound_name, what));
    }
  };
  require(
      [](const StepFile& file) { return frameworks().says(Named::marker, file.name) != nullptr; },
      "this file, which is written last");
  if (const Profile* framework = sound.framework) {
    // A part that is lacking is reported as a part.
    const auto is_needed = [&](const StepFile& file) {
      const Name name(name_of(file.name));
      return file.role == StepFile::Role::side &&
             frameworks().says(Named::marker, name) == nullptr &&
             std::ranges::any_of(framework->needs,
                                 [&](const std::string& pattern) { return name.matches(pattern); });
    };
    require(is_needed,
            fmt::format("this file, which {} needs in order to resume", framework->name));
  }
  return lost;
}

std::optional<Finding> find_first_missing(const Inventory& step, const Inventory& sound,
                                          const OpenPrevious& open_previous) {
  PartMatch match = match_parts(step, sound);
  const auto is_extra = [&](const Part* part) { return !is_needed_to_resume(*part); };
  if (std::ranges::any_of(match.only_in_b, is_extra)) {
    if (const std::optional<Inventory> previous = open_previous()) {
      const std::vector<const Part*> given_up = match_parts(*previous, sound).only_in_b;
      std::erase_if(match.only_in_b, [&](const Part* part) {
        return is_extra(part) && std::ranges::count(given_up, part) > 0;
      });
    }
  }
  const std::string sound_name = printable(name_of(sound.path));
  for (const Finding& missing : find_missing_parts(match, sound_name)) {
    if (missing.severity == Severity::error) return missing;
  }

  for (const PartPair& pair : match.pairs) {
    if (const std::optional<std::string> name = find_lost_kind_of_file(pair)) {
      return missing_file(*name, sound_name, "files of this kind");
    }
  }
  if (std::optional<Finding> lost = find_lost_shards(step, match, open_previous)) return lost;
  for (const Finding& lost : find_lost_side_files(step, sound, match, sound_name)) {
    if (!is_added_config(lost, sound, open_previous)) return lost;
  }
  return std::nullopt;
}

bool is_start_of(const Inventory& step, const Inventory& sound) {
  const NamesBySeries known = all_files_of(sound);
  return std::ranges::all_of(step.files, [&](const StepFile& file) {
    return is_hidden(file.name) || known.contains(Name(file.name).series());
  });
}

}  // namespace shardkit
