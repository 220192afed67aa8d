#include "lib/jobs/steps/run.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "lib/format/registry.hpp"
#include "lib/jobs/locate.hpp"
#include "lib/jobs/rank_keys.hpp"
#include "lib/jobs/steps/names.hpp"
#include "lib/jobs/steps/pointer.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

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

/// A trainer may mark its newest step with "-last", and that is still one of the steps.
std::string family_in_run(const std::string& name) {
  constexpr std::string_view kMark = "#-last";
  std::string family = family_of(name);
  if (const size_t at = family.rfind(kMark); at != std::string::npos)
    family.replace(at, kMark.size(), "#");
  return family;
}

/// Whether a family with this first member belongs to the folder's own step.
bool starts_parts_of_a_step(const std::string& first) {
  const Conventions& conventions = registry().conventions;
  if (piece_pattern_of(first) != nullptr || is_named_as(conventions.never_steps, first) ||
      registry().owns_file(first))
    return true;
  const std::vector<int64_t> numbers = numbers_in(first);
  const bool counts_from_the_start = numbers.size() == 1 && numbers[0] <= 1;
  return counts_from_the_start &&
         (names_training_state(first) || is_named_as(conventions.numbered_models, first));
}

bool holds_checkpoint(const Folder& folder, int levels_left) {
  if (format_of_folder(folder) != nullptr) return true;
  return std::ranges::any_of(folder.listing(), [&](const FileInfo& item) {
    if (is_hidden(item.name)) return false;
    if (!item.is_folder) return registry().first_with_role(item.name, FileRole::whole) != nullptr;
    return levels_left > 0 && holds_checkpoint(folder.subfolder(item.name), levels_left - 1);
  });
}

/// A folder of logs may have a number in its name too.
bool has_a_checkpoint(const Folder& run, const Family& family) {
  constexpr int kLevels = 3;
  return std::ranges::any_of(family, [&](const RunEntry& entry) {
    if (entry.is_broken_link) return false;
    return !entry.is_folder || holds_checkpoint(run.subfolder(entry.name), kLevels);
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
    if (!item.is_folder && registry().first_with_role(item.name, FileRole::whole) == nullptr)
      continue;
    entries.push_back({item, is_temporary(item.name) || run.has_file(item.name + "-unfinished")});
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
  for (size_t i = 1; i < steps.size(); ++i) {
    if (differ_first_in_a_decimal(steps[i].name, steps[i - 1].name))
      throw_no_order(run, steps[i].name, steps[i - 1].name);
  }
  return steps;
}

/// Whether entries that are named alike are steps, and not numbered parts of one.
bool are_steps(const std::vector<std::string>& names) {
  if (names.size() < 2 || starts_parts_of_a_step(names[0])) return false;
  const std::optional<RankInKey> first_rank = find_rank_in_file_name(names.front());
  const std::optional<RankInKey> last_rank = find_rank_in_file_name(names.back());
  if (first_rank && last_rank && first_rank->family == last_rank->family) return false;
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
  std::vector<Family> finished;
  std::map<std::string, Family> temporary;
  for (auto& [name, family] : group_entries(run, glob)) {
    if (glob.empty() && starts_parts_of_a_step(family[0].name)) {
      has_parts = true;
    } else if (is_temporary(name)) {
      temporary[name] = std::move(family);
    } else if (has_a_checkpoint(run, family)) {
      finished.push_back(std::move(family));
    }
  }

  RunListing listing;
  if (!finished.empty()) listing.steps = take_largest(run, finished);
  // A step that wraps an engine's checkpoint has one numbered folder, which its pointer names.
  const bool wraps_one_tag = has_own_checkpoint && listing.steps.size() == 1 && read_pointer(run) &&
                             std::ranges::any_of(run.listing(), [](const FileInfo& item) {
                               return names_training_state(item.name);
                             });
  if (glob.empty() && has_parts && (listing.steps.empty() || wraps_one_tag)) {
    throw_cannot_run("{} is a checkpoint; name the folder that holds the steps",
                     printable(run.path()));
  }
  for (const Family& family : finished) {
    for (const RunEntry& entry : family) listing.others.push_back(entry.name);
  }
  const std::string of_steps = listing.steps.empty() ? "" : family_in_run(listing.steps[0].name);
  for (const auto& [name, family] : temporary) {
    const bool becomes_a_step = !of_steps.empty() && name.find(of_steps) != std::string::npos;
    if (becomes_a_step || has_a_checkpoint(run, family))
      listing.steps.insert(listing.steps.end(), family.begin(), family.end());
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
    if (names.size() > steps.size() && are_steps(names)) steps = names;
  }
  for (std::string& name : steps) name.insert(0, shared);
  return steps;
}

}  // namespace shardkit
