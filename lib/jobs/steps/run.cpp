#include "lib/jobs/steps/run.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/jobs/locate.hpp"
#include "lib/jobs/rank_keys.hpp"
#include "lib/jobs/steps/names.hpp"
#include "lib/jobs/steps/pointer.hpp"

namespace shardkit {
namespace {

using Family = std::vector<RunEntry>;

/// Whether a number such as a loss, and not a step, puts two names in their order.
bool differ_first_in_a_decimal(const std::string& a, const std::string& b) {
  if (a == b) return false;
  const size_t at = std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
  size_t begin = at;
  size_t end = at;
  while (begin > 0 && is_digit(a[begin - 1])) --begin;
  while (end < a.size() && is_digit(a[end])) ++end;
  const auto is_point = [&](size_t point) {
    return point > 0 && point + 1 < a.size() && a[point] == '.' && is_digit(a[point - 1]) &&
           is_digit(a[point + 1]);
  };
  return (begin > 0 && is_point(begin - 1)) || is_point(end);
}

/// Trainers save under such a name, and rename the folder once the save is complete.
bool is_temporary(const std::string& name) {
  const std::string lower = lower_case(name);
  const auto has = [&](const char* word) { return lower.find(word) != std::string::npos; };
  constexpr std::array<std::string_view, 1> kTemp = {"temp"};
  return has("tmp") || (lower.starts_with("temp") && has_word(name, kTemp)) || has("unfinished") ||
         has("incomplete") || has("partial");
}

/// Whether the name is that of a copy which a trainer keeps beside its steps.
bool is_kept_copy(const std::string& name) {
  constexpr std::array<std::string_view, 4> kWords = {"last", "latest", "best", "final"};
  return has_word(name, kWords);
}

/// Where the step's number is in a family: after a word such as "step", or else the first number.
size_t place_of_step(const std::string& family) {
  for (size_t at = family.find('#'); at != std::string::npos; at = family.find('#', at + 1)) {
    if (counts_steps(family.substr(0, at + 1))) return at;
  }
  return family.find('#');
}

/// Gives each metric after the step's number the form of a plain decimal, "#.#", whether it is
/// negative, has an exponent or is not finite.
std::string with_plain_metrics(std::string family) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 9> kPlainForms{
      {{"#.#e-#", "#.#"},
       {"#.#e+#", "#.#"},
       {"#e-#", "#.#"},
       {"#e+#", "#.#"},
       {"nan", "#.#"},
       {"inf", "#.#"},
       {"=-#", "=#"},
       {"_-#", "_#"},
       {"--#", "-#"}}};
  const size_t step = place_of_step(family);
  if (step == std::string::npos) return family;
  for (const auto& [form, plain] : kPlainForms) {
    for (size_t at = family.find(form, step + 1); at != std::string::npos;
         at = family.find(form, at + 1)) {
      const size_t end = at + form.size();
      const bool touches_letter =
          is_letter(family[at - 1]) || (end < family.size() && is_letter(family[end]));
      const bool is_in_a_word = is_letter(form[0]) && touches_letter;
      if (!is_in_a_word) family.replace(at, form.size(), plain);
    }
  }
  return family;
}

/// A trainer may mark its newest step with "-last", or one that it saves a second time with "-v1".
/// Both are still steps like the others.
std::string family_in_run(const std::string& name) {
  std::string family = with_plain_metrics(family_of(name));
  for (const std::string_view mark : {"#-v#", "#-last"}) {
    if (const size_t at = family.rfind(mark); at != std::string::npos) {
      family.replace(at, mark.size(), "#");
    }
  }
  return family;
}

/// Whether the family that starts with `first` counts the parts of one step. `has_entry` tells
/// what else is in the folder.
bool starts_parts_of_a_step(const std::string& first,
                            const std::function<bool(const std::string&)>& has_entry) {
  const Conventions& conventions = registry().conventions;
  if (is_named_as(conventions.never_steps, first) || registry().owns_file(first)) return true;
  const std::vector<int64_t> numbers = numbers_in(first);
  const bool is_state =
      names_training_state(first) || is_named_as(conventions.numbered_models, first);
  if (is_state && numbers == std::vector<int64_t>{0}) return true;
  if (counts_steps(first)) return false;
  if (piece_pattern_of(first) != nullptr) return true;
  // Libraries give the first of several no number: "text_encoder", then "text_encoder_2".
  const std::string unnumbered = group_of(first);
  const bool is_named_by_a_library =
      is_state || first.find('.') == std::string::npos || registry().owns_file(unnumbered);
  return numbers.size() == 1 && numbers[0] <= 2 && is_named_by_a_library && has_entry(unnumbered);
}

/// Whether two names differ only in a rank.
bool are_ranks_of_one_save(const std::string& a, const std::string& b) {
  const std::optional<RankInKey> of_a = find_rank_in_file_name(a);
  const std::optional<RankInKey> of_b = find_rank_in_file_name(b);
  return of_a && of_b && of_a->family == of_b->family;
}

bool may_be_step(const FileInfo& item) {
  return item.is_folder || registry().first_with_role(item.name, FileRole::whole) != nullptr ||
         is_named_as(registry().conventions.step_files, item.name);
}

bool has_unfinished_marker(const Folder& run, const std::string& name) {
  return run.has_file(name + "-unfinished") ||
         run.has_file(name.substr(0, name.rfind('.')) + "-unfinished");
}

/// Whether any entry is a checkpoint or holds one. A folder of logs may have a number in its name
/// too.
bool has_a_checkpoint(const Folder& run, const Family& family) {
  return std::ranges::any_of(family, [&](const RunEntry& entry) {
    if (entry.is_broken_link) return false;
    return !entry.is_folder || holds_checkpoint(run.subfolder(entry.name));
  });
}

bool is_older(const RunEntry& a, const RunEntry& b) {
  const std::vector<int64_t> of_a = numbers_in(a.name);
  const std::vector<int64_t> of_b = numbers_in(b.name);
  return of_a != of_b ? of_a < of_b : natural_less(a.name, b.name);
}

/// The entries that may be steps, by family, each oldest first.
std::map<std::string, Family> group_entries(const Folder& run, const std::string& glob) {
  std::vector<RunEntry> entries;
  for (const FileInfo& item : run.listing()) {
    if (!may_be_step(item)) continue;
    entries.push_back({item, is_temporary(item.name) || has_unfinished_marker(run, item.name)});
  }
  for (const std::string& link : run.store().broken_links(run.path())) {
    entries.push_back({{.name = link}, /*is_unfinished=*/false, /*is_broken_link=*/true});
  }
  std::ranges::sort(entries, is_older);
  std::map<std::string, Family> families;
  for (const RunEntry& entry : entries) {
    const bool is_wanted =
        glob.empty() ? !numbers_in(entry.name).empty() : glob_matches(glob, entry.name);
    if (is_wanted && !is_hidden(entry.name)) families[family_in_run(entry.name)].push_back(entry);
  }
  return families;
}

[[noreturn]] void throw_no_order(const Folder& run, const std::string& a, const std::string& b) {
  throw_cannot_run(
      "cannot tell whether {} or {} is newer in {}: steps must be named alike, with their "
      "number before any metric; choose some with --steps",
      quote(a), quote(b), printable(run.path()));
}

/// Some jobs save each step as two files, such as "model_20.pt" and "optim_20.pt". Those families
/// tie, and the half of a save that was cut short must not settle that.
bool differ_by_half_a_save(const Family& longer, const Family& shorter) {
  const auto numbers = [](const RunEntry& entry) { return numbers_in(entry.name); };
  return names_training_state(longer[0].name) != names_training_state(shorter[0].name) &&
         !is_kept_copy(shorter[0].name) && !longer[0].is_folder &&
         std::ranges::equal(std::span(longer).first(longer.size() - 1), shorter, {}, numbers,
                            numbers);
}

/// Takes the steps out of `families`, of which there is at least one.
Family take_largest(const Folder& run, std::vector<Family>& families) {
  // Copies such as "last-v1" count only where there is nothing else.
  const auto weight = [](const Family& family) {
    return std::pair(!is_kept_copy(family_in_run(family[0].name)), family.size());
  };
  std::ranges::stable_sort(families, {}, weight);
  Family steps = std::move(families.back());
  families.pop_back();
  if (!families.empty() && weight(families.back()) == weight(steps)) {
    throw_no_order(run, steps.back().name, families.back().back().name);
  }
  for (const Family& other : families) {
    if (!differ_by_half_a_save(steps, other)) continue;
    throw_cannot_run(
        "{} in {} has no file like {} beside it, as the steps before it have; a step must be one "
        "file or one folder, so choose one kind of file with --steps",
        quote(steps.back().name), printable(run.path()), quote(other.back().name));
  }
  for (size_t i = 1; i < steps.size(); ++i) {
    if (differ_first_in_a_decimal(steps[i].name, steps[i - 1].name) ||
        differ_first_in_a_decimal(steps[i - 1].name, steps[i].name)) {
      throw_no_order(run, steps[i].name, steps[i - 1].name);
    }
    if (are_ranks_of_one_save(steps[i].name, steps[i - 1].name)) {
      throw_cannot_run(
          "{} and {} in {} are the ranks of one save; a step must be one file or one folder",
          quote(steps[i - 1].name), quote(steps[i].name), printable(run.path()));
    }
  }
  return steps;
}

bool is_engine_folder(const Folder& run, const FileInfo& entry) {
  const Format* format = entry.is_folder ? format_of_folder(run.subfolder(entry.name)) : nullptr;
  return format != nullptr && format->traits().is_locked_to_ranks;
}

/// Whether entries that are named alike are steps, and not numbered parts of one.
bool are_steps(const std::vector<std::string>& names, const std::set<std::string>& entries) {
  const auto has_entry = [&](const std::string& name) { return entries.contains(name); };
  if (names.size() < 2 || starts_parts_of_a_step(names[0], has_entry) ||
      are_ranks_of_one_save(names.front(), names.back())) {
    return false;
  }
  const bool counts_from_zero =
      numbers_in(names.front()) == std::vector<int64_t>{0} &&
      numbers_in(names.back()) == std::vector<int64_t>{std::ssize(names) - 1};
  return counts_steps(names[0]) || !counts_from_zero;
}

}  // namespace

RunListing list_run(const Folder& run, const std::string& glob) {
  const bool has_own_checkpoint = std::ranges::any_of(
      run.listing(), [](const FileInfo& item) { return registry().owns_file(item.name); });
  bool has_parts = has_own_checkpoint;
  const auto has_entry = [&](const std::string& name) {
    return std::ranges::count(run.listing(), name, &FileInfo::name) > 0;
  };
  std::vector<Family> finished;
  std::map<std::string, Family> temporary;
  for (auto& [name, family] : group_entries(run, glob)) {
    if (glob.empty() && starts_parts_of_a_step(family[0].name, has_entry)) {
      has_parts = true;
    } else if (is_temporary(name)) {
      temporary[name] = std::move(family);
    } else if (has_a_checkpoint(run, family)) {
      finished.push_back(std::move(family));
    }
  }

  // The numbers of files that are all one checkpoint count its ranks, and not steps.
  const auto is_of_ranks = [&](const Family& family) {
    return !family[0].is_folder && !family[0].is_broken_link &&
           std::ranges::any_of(registry().formats, [&](const auto& format) {
             return format->is_member_by_contents(run.shared_store(), run.path_of(family[0].name));
           });
  };
  if (glob.empty() && std::ranges::any_of(finished, is_of_ranks)) {
    std::erase_if(finished, [](const Family& family) { return !family[0].is_folder; });
    has_parts = true;
  }

  RunListing listing;
  if (!finished.empty()) listing.steps = take_largest(run, finished);
  // A trainer's step may wrap an engine's checkpoint, which is numbered too.
  const bool wraps_an_engine =
      listing.steps.size() == 1 && read_pointer(run) && is_engine_folder(run, listing.steps[0]);
  if (glob.empty() && has_parts && (listing.steps.empty() || wraps_an_engine)) {
    throw_cannot_run("{} is a checkpoint; name the folder that holds the steps",
                     printable(run.path()));
  }
  for (const Family& family : finished) {
    for (const RunEntry& entry : family) listing.others.push_back(entry.name);
  }
  const std::string of_steps = listing.steps.empty() ? "" : family_in_run(listing.steps[0].name);
  for (const auto& [name, family] : temporary) {
    const bool becomes_a_step = !of_steps.empty() && name.find(of_steps) != std::string::npos;
    if (becomes_a_step || has_a_checkpoint(run, family)) {
      listing.steps.insert(listing.steps.end(), family.begin(), family.end());
    }
  }
  std::ranges::sort(listing.steps, is_older);
  return listing;
}

std::vector<std::string> find_steps_among(std::span<const std::string> paths) {
  // The run may lie deeper, beneath folders that all of the paths share.
  std::string shared;
  std::set<std::string> entries;
  while (true) {
    entries.clear();
    for (const std::string& path : paths) {
      const std::string rest = path.substr(std::min(shared.size(), path.size()));
      entries.insert(rest.substr(0, rest.find('/')));
    }
    if (entries.size() != 1 || entries.begin()->empty()) break;
    shared += *entries.begin() + "/";
  }

  std::map<std::string, std::vector<std::string>> families;
  for (const std::string& name : entries) families[family_in_run(name)].push_back(name);
  std::vector<std::string> steps;
  for (auto& [family, names] : families) {
    std::ranges::sort(names, natural_less);
    if (names.size() > steps.size() && are_steps(names, entries)) steps = names;
  }
  for (std::string& name : steps) name.insert(0, shared);
  return steps;
}

}  // namespace shardkit
