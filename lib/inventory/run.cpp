#include "lib/inventory/run.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/format/registry.hpp"
#include "lib/io/tree.hpp"

namespace shardkit {
namespace {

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

std::vector<int64_t> numbers_in(const std::string& name) { return Name(name).values(); }

/// Whether the name is that of a copy which a trainer keeps beside its steps.
bool is_kept_copy(const std::string& name) {
  return frameworks().has_word(WordList::kept_copy, Name(name));
}

/// Where the step's number is in a name's series: after a word such as "step", or else the first.
size_t place_of_step(const Name& name) {
  const Name::Number* step = frameworks().number_after(WordList::step, name);
  size_t at = name.series().find('#');
  for (const Name::Number* one = name.numbers().data(); step != nullptr && one != step; ++one) {
    at = name.series().find('#', at + 1);
  }
  return at;
}

/// Gives each metric after the step's number the form of a plain decimal, "#.#", whether it is
/// negative, has an exponent or is not finite.
std::string with_plain_metrics(const Name& name) {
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
  std::string series = name.series();
  const size_t step = place_of_step(name);
  if (step == std::string::npos) return series;
  for (const auto& [form, plain] : kPlainForms) {
    for (size_t at = series.find(form, step + 1); at != std::string::npos;
         at = series.find(form, at + 1)) {
      const size_t end = at + form.size();
      const bool touches_letter =
          is_letter(series[at - 1]) || (end < series.size() && is_letter(series[end]));
      const bool is_in_a_word = is_letter(form[0]) && touches_letter;
      if (!is_in_a_word) series.replace(at, form.size(), plain);
    }
  }
  return series;
}

/// A trainer may mark its newest step, or one that it saves a second time, with a suffix. Both are
/// still steps like the others.
std::string series_in_run(const std::string& name) {
  std::string series = with_plain_metrics(Name(name));
  for (const std::string& suffix : frameworks().words(WordList::step_suffix)) {
    if (const size_t at = series.rfind("#" + suffix); at != std::string::npos) {
      series.erase(at + 1, suffix.size());
    }
  }
  return series;
}

/// Whether the series that starts with `first` counts the parts of one step. `has_entry` tells
/// what else is in the folder.
bool starts_parts_of_a_step(const std::string& first,
                            const std::function<bool(const std::string&)>& has_entry) {
  const Name name(first);
  if (frameworks().says(Named::never_step, name) != nullptr || registry().owns_file(first)) {
    return true;
  }
  const std::vector<int64_t> numbers = name.values();
  const bool is_state = frameworks().says_training_state(first) != nullptr ||
                        frameworks().says(Named::numbered_model, name) != nullptr;
  if (is_state && numbers == std::vector<int64_t>{0}) return true;
  if (frameworks().counts_steps(name)) return false;
  if (frameworks().is_piece(name)) return true;
  // Libraries give the first of several no number: "text_encoder", then "text_encoder_2".
  const std::string unnumbered = name.unnumbered();
  const bool is_named_by_a_library =
      is_state || first.find('.') == std::string::npos || registry().owns_file(unnumbered);
  return numbers.size() == 1 && numbers[0] <= 2 && is_named_by_a_library && has_entry(unnumbered);
}

/// Whether two names differ only in a rank.
bool are_ranks_of_one_save(const std::string& a, const std::string& b) {
  const std::optional<RankInName> of_a = frameworks().rank_of_file(a);
  const std::optional<RankInName> of_b = frameworks().rank_of_file(b);
  return of_a && of_b && of_a->series == of_b->series;
}

bool may_be_step(const FileInfo& item) {
  return item.is_folder || registry().names_whole_file(item.name) ||
         frameworks().says(Named::step_file, item.name) != nullptr;
}

bool has_unfinished_marker(const Folder& run, const std::string& name) {
  return std::ranges::any_of(frameworks().words(WordList::unfinished_marker),
                             [&](const auto& suffix) {
                               return run.has_file(name + suffix) ||
                                      run.has_file(name.substr(0, name.rfind('.')) + suffix);
                             });
}

/// Trainers save under another name, and rename the folder once the save is complete. Unless a
/// profile knows that name, a word such as "partial" marks it only if the name without that word is
/// of another series in the run: "partial_fc-step-100" is an ordinary step.
bool is_temporary(const std::string& entry, const std::set<std::string>& all_series) {
  if (frameworks().says(Named::unfinished, entry) != nullptr) return true;
  const Name name(series_in_run(entry));
  return std::ranges::any_of(
      frameworks().words(WordList::unfinished), [&](const std::string& word) {
        return name.has_word(word) && all_series.contains(name.series_without(word));
      });
}

/// Whether any entry is a checkpoint or holds one. A folder of logs may have a number in its name
/// too.
bool has_a_checkpoint(const Folder& run, const RunSeries& series, Finder& finder) {
  return std::ranges::any_of(series, [&](const RunEntry& entry) {
    if (entry.is_broken_link) return false;
    return !entry.is_folder || finder.holds_checkpoint(run.subfolder(entry.name));
  });
}

bool is_older(const RunEntry& a, const RunEntry& b) {
  const std::vector<int64_t> of_a = numbers_in(a.name);
  const std::vector<int64_t> of_b = numbers_in(b.name);
  return of_a != of_b ? of_a < of_b : natural_less(a.name, b.name);
}

/// The entries that may be steps, by series, each oldest first.
std::map<std::string, RunSeries> group_entries(const Folder& run, const std::string& glob) {
  std::set<std::string> all_series;
  for (const FileInfo& item : run.listing()) all_series.insert(series_in_run(item.name));
  std::vector<RunEntry> entries;
  for (const FileInfo& item : run.listing()) {
    if (!may_be_step(item)) continue;
    const bool is_renamed_later = is_temporary(item.name, all_series);
    entries.push_back(
        {item, is_renamed_later || has_unfinished_marker(run, item.name), is_renamed_later});
  }
  for (const std::string& link : run.store().broken_links(run.path())) {
    entries.push_back(
        {{.name = link}, /*is_unfinished=*/false, /*is_temporary=*/false, /*is_broken_link=*/true});
  }
  std::ranges::sort(entries, is_older);
  std::map<std::string, RunSeries> by_series;
  for (const RunEntry& entry : entries) {
    const bool is_wanted =
        glob.empty() ? !numbers_in(entry.name).empty() : glob_matches(glob, entry.name);
    if (is_wanted && !is_hidden(entry.name)) by_series[series_in_run(entry.name)].push_back(entry);
  }
  return by_series;
}

[[noreturn]] void throw_no_order(const Folder& run, const std::string& a, const std::string& b) {
  throw_cannot_run(
      "cannot tell whether {} or {} is newer in {}: steps must be named alike, with their "
      "number before any metric; choose some with --steps",
      quote(a), quote(b), printable(run.path()));
}

/// The number, times what a letter after it stands for, as in "900k".
int64_t with_unit(const Name& name, const Name::Number& number) {
  constexpr int64_t kThousand = 1000;
  const std::string rest = name.text().substr(number.end);
  const bool is_one_letter = rest.size() == 1 || (rest.size() > 1 && !is_letter(rest[1]));
  const size_t unit = is_one_letter ? std::string_view("km").find(lower_case(rest)[0]) : rest.npos;
  if (unit == rest.npos || number.value > std::numeric_limits<int32_t>::max()) return number.value;
  return number.value * (unit == 0 ? kThousand : kThousand * kThousand);
}

/// The numbers that count steps: the last in a row that follow words such as "epoch" and "step",
/// or else the first number.
std::vector<int64_t> step_numbers(const Name& name) {
  std::vector<int64_t> numbers;
  bool is_in_row = false;
  for (const Name::Number& number : name.numbers()) {
    const auto is_before = [&](const std::string& word) { return name.precedes(word, number); };
    const bool counts = std::ranges::any_of(frameworks().words(WordList::step), is_before);
    if (counts && !is_in_row) numbers.clear();
    if (counts) numbers.push_back(with_unit(name, number));
    is_in_row = counts;
  }
  // The number in "last-v2" counts copies.
  if (numbers.empty() && !name.numbers().empty() && !is_kept_copy(name.text())) {
    numbers.push_back(with_unit(name, name.numbers()[0]));
  }
  return numbers;
}

/// Some jobs save each step as several files, such as "model_20.pt" and "optim_20.pt". Whether
/// `other` has files for the steps before the newest, but none for that.
bool differ_by_half_a_save(const RunSeries& steps, const RunSeries& other) {
  const auto is_state = [](const RunSeries& series) {
    return frameworks().says_training_state(series[0].name) != nullptr;
  };
  if (is_state(steps) == is_state(other) || is_kept_copy(other[0].name) || steps[0].is_folder ||
      steps.size() < 2) {
    return false;
  }
  const auto has_its_like = [&](const RunEntry& step) {
    return std::ranges::any_of(other, [&](const RunEntry& one) {
      return step_numbers(Name(one.name)) == step_numbers(Name(step.name));
    });
  };
  const auto before = std::span(steps).first(steps.size() - 1);
  return !has_its_like(steps.back()) &&
         std::ranges::all_of(before.last(std::min<size_t>(2, before.size())), has_its_like);
}

/// Takes the steps out of `all_series`, of which there is at least one.
RunSeries take_steps(const Folder& run, std::vector<RunSeries>& all_series,
                     const std::function<bool(const RunSeries&)>& can_resume) {
  // Copies such as "last-v1" count only where there is nothing else.
  using Weight = std::tuple<bool, bool, bool, size_t>;
  std::map<std::string, Weight> weights;
  for (const RunSeries& series : all_series) {
    weights[series[0].name] = {
        !is_kept_copy(series_in_run(series[0].name)), all_series.size() > 1 && can_resume(series),
        frameworks().says(Named::by_product, series[0].name) == nullptr, series.size()};
  }
  const auto weight = [&](const RunSeries& series) { return weights.at(series[0].name); };
  std::ranges::stable_sort(all_series, {}, weight);
  RunSeries steps = std::move(all_series.back());
  all_series.pop_back();
  if (!all_series.empty() && weight(all_series.back()) == weight(steps)) {
    throw_no_order(run, steps.back().name, all_series.back().back().name);
  }
  for (const RunSeries& other : all_series) {
    if (!differ_by_half_a_save(steps, other)) continue;
    throw_cannot_run(
        "{} in {} has no file like {} beside it, as the steps before it have; a step must be one "
        "file or one folder, so choose one kind of file with --steps",
        quote(steps.back().name), printable(run.path()), quote(other.back().name));
  }
  for (size_t i = 1; i < steps.size(); ++i) {
    if (differ_first_in_a_decimal(steps[i].name, steps[i - 1].name) ||
        differ_first_in_a_decimal(steps[i - 1].name, steps[i].name) ||
        names_a_later_step(steps[i - 1].name, steps[i].name)) {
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

std::vector<RunEntry> find_kept_copies(const Folder& run, const RunSeries& steps, Finder& finder) {
  std::vector<RunEntry> copies;
  for (const FileInfo& item : run.listing()) {
    const bool may_be_copy = is_kept_copy(item.name) && may_be_step(item) &&
                             !is_hidden(item.name) && !frameworks().is_run_file(item.name) &&
                             !run.store().link_target(run.path_of(item.name)) &&
                             frameworks().says(Named::unfinished, item.name) == nullptr &&
                             std::ranges::count(steps, item.name, &FileInfo::name) == 0;
    const RunSeries alone(1, RunEntry{item});
    if (may_be_copy && has_a_checkpoint(run, alone, finder)) copies.push_back(alone[0]);
  }
  return copies;
}

bool is_engine_folder(const Folder& run, const FileInfo& entry, Finder& finder) {
  const Format* format = entry.is_folder ? finder.format_of(run.subfolder(entry.name)) : nullptr;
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
  return frameworks().counts_steps(Name(names[0])) || !counts_from_zero;
}

}  // namespace

bool names_a_later_step(const std::string& a, const std::string& b) {
  std::vector<int64_t> of_a = step_numbers(Name(a));
  std::vector<int64_t> of_b = step_numbers(Name(b));
  // "epoch-1-step-900" is held to "step-800" by its last number.
  const auto shared = std::min(std::ssize(of_a), std::ssize(of_b));
  return std::lexicographical_compare(of_b.end() - shared, of_b.end(), of_a.end() - shared,
                                      of_a.end());
}

RunListing list_run(const Folder& run, const std::string& glob,
                    const std::function<bool(const RunSeries&)>& can_resume) {
  Finder finder;
  bool has_parts = std::ranges::any_of(
      run.listing(), [](const FileInfo& item) { return registry().owns_file(item.name); });
  const auto has_entry = [&](const std::string& name) {
    return std::ranges::count(run.listing(), name, &FileInfo::name) > 0;
  };
  std::vector<RunSeries> finished;
  std::map<std::string, RunSeries> temporary;
  for (auto& [name, series] : group_entries(run, glob)) {
    if (glob.empty() && starts_parts_of_a_step(series[0].name, has_entry)) {
      has_parts = true;
    } else if (series[0].is_temporary) {
      temporary[name] = std::move(series);
    } else if (has_a_checkpoint(run, series, finder)) {
      finished.push_back(std::move(series));
    }
  }

  // The numbers of files that are all one checkpoint count its ranks, and not steps.
  const auto is_of_ranks = [&](const RunSeries& series) {
    return !series[0].is_folder && !series[0].is_broken_link &&
           std::ranges::any_of(registry().formats, [&](const auto& format) {
             return format->is_member_by_contents(run.shared_store(), run.path_of(series[0].name));
           });
  };
  if (glob.empty() && std::ranges::any_of(finished, is_of_ranks)) {
    std::erase_if(finished, [](const RunSeries& series) { return !series[0].is_folder; });
    has_parts = true;
  }

  RunListing listing;
  if (!finished.empty()) listing.steps = take_steps(run, finished, can_resume);
  // A trainer's step may wrap an engine's checkpoint, which is numbered too.
  const bool wraps_an_engine = listing.steps.size() == 1 &&
                               is_engine_folder(run, listing.steps[0], finder) &&
                               !read_pointers(run).empty();
  if (glob.empty() && has_parts && (listing.steps.empty() || wraps_an_engine)) {
    throw_cannot_run("{} is a checkpoint; name the folder that holds the steps",
                     printable(run.path()));
  }
  listing.others = std::move(finished);
  if (glob.empty()) listing.kept_copies = find_kept_copies(run, listing.steps, finder);
  const std::string of_steps = listing.steps.empty() ? "" : series_in_run(listing.steps[0].name);
  for (const auto& [name, series] : temporary) {
    const bool becomes_a_step = !of_steps.empty() && name.find(of_steps) != std::string::npos;
    if (becomes_a_step || has_a_checkpoint(run, series, finder)) {
      listing.steps.insert(listing.steps.end(), series.begin(), series.end());
    }
  }
  std::ranges::sort(listing.steps, is_older);
  // A job script takes "no step" for a reason to start from scratch.
  if (glob.empty() && listing.steps.empty() && finder.holds_checkpoint(run)) {
    throw_cannot_run(
        "{} holds checkpoints, but none that is numbered like a step; name the folder that holds "
        "the steps, or choose among its entries with --steps",
        printable(run.path()));
  }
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

  std::map<std::string, std::vector<std::string>> all_series;
  for (const std::string& name : entries) all_series[series_in_run(name)].push_back(name);
  std::vector<std::string> steps;
  for (auto& [series, names] : all_series) {
    std::ranges::sort(names, natural_less);
    if (names.size() > steps.size() && are_steps(names, entries)) steps = names;
  }
  for (std::string& name : steps) name.insert(0, shared);
  return steps;
}

}  // namespace shardkit
