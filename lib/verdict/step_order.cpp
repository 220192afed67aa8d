#include "lib/verdict/step_order.hpp"

#include <algorithm>
#include <filesystem>
#include <numeric>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/inventory/run.hpp"
#include "lib/verdict/saved_counts.hpp"

namespace shardkit {
namespace {

/// The names in a path, which are the same from whichever folder it was typed.
std::vector<std::string> names_in_path(const Inventory& step) {
  const bool is_local = !step.folder.store().is_remote();
  std::vector<std::string> names = split(
      is_local ? std::filesystem::absolute(step.path).lexically_normal().string() : step.path, '/');
  std::erase(names, "");
  return names;
}

/// The text before the number that counts steps, which all steps of a run share. Nothing if the
/// name has no such number.
std::optional<std::string> text_before_step(const std::string& text) {
  const Name name(text);
  if (const Name::Number* number = frameworks().number_after(WordList::step, name)) {
    return text.substr(0, number->begin);
  }
  const bool is_only_number = Name(text.substr(0, text.find('.'))).series() == "#";
  return is_only_number && name.numbers().size() == 1 ? std::optional("") : std::nullopt;
}

/// Whether a trainer might give the name to a step, though no number in it counts steps.
bool is_unnumbered_step(const Name& name) {
  return frameworks().has_word(WordList::kept_copy, name) ||
         frameworks().has_word(WordList::step, name);
}

/// The text without its decimal fractions, which in a step's name are scores such as its loss.
std::string without_scores(std::string text) {
  const Name name(text);
  for (size_t i = name.numbers().size(); i >= 2; --i) {
    const Name::Number& whole = name.numbers()[i - 2];
    const Name::Number& fraction = name.numbers()[i - 1];
    if (whole.end + 1 != fraction.begin || text[whole.end] != '.') continue;
    text.erase(whole.begin, fraction.end - whole.begin);
    --i;
  }
  return text;
}

/// The name up to the end of the setting that tells runs apart: "seed42" for "seed42_500.pt". It is
/// empty if the name has no word for such a setting, and the whole name if no number follows that.
std::string_view own_run_of(const Name& name) {
  if (!frameworks().has_word(WordList::own_run, name)) return "";
  const std::string_view text = name.text();
  const Name::Number* number = frameworks().number_after(WordList::own_run, name);
  if (number == nullptr) return text;
  // The setting may go on, as in "lr0.01" and "lr1e-4".
  size_t end = number->end;
  while (end < text.size() && text[end] != '_' && (text[end] != '-' || text[end - 1] == 'e')) ++end;
  const bool is_last = std::ranges::none_of(frameworks().words(WordList::own_run), [&](auto& word) {
    return Name(text.substr(end)).has_word(word);
  });
  return is_last ? text.substr(0, end) : text;
}

/// Whether two entries of one folder may be steps of one run.
bool may_be_of_one_run(const std::string& a, const std::string& b, bool are_files) {
  const std::optional<std::string> before_a = text_before_step(a);
  const std::optional<std::string> before_b = text_before_step(b);
  if (before_a && before_a == before_b) return true;
  const Name one(a);
  const Name other(b);
  if (own_run_of(one) != own_run_of(other)) return false;
  if (before_a && before_b) return without_scores(*before_a) == without_scores(*before_b);
  // Folders under free names are mostly the outputs of different jobs.
  return are_files || one.series() == other.series() ||
         ((before_a || is_unnumbered_step(one)) && (before_b || is_unnumbered_step(other)));
}

class StepSorter {
 public:
  StepSorter(std::span<const std::shared_ptr<const Checkpoint>> checkpoints, Runtime runtime)
      : checkpoints_(checkpoints), runtime_(std::move(runtime)), order_(checkpoints.size()) {
    runtime_.team = &solo_team();
    std::iota(order_.begin(), order_.end(), 0);
    for (const auto& one : checkpoints) paths_.push_back(names_in_path(one->inventory()));
  }

  std::vector<size_t> run() && {
    std::vector<Run> runs;
    for (size_t position = 0; position < paths_.size(); ++position) {
      const auto takes_it = [&](Run& run) { return join_run(run, position); };
      if (std::ranges::none_of(runs, takes_it)) runs.push_back({{position}});
    }
    for (const Run& run : runs) {
      if (run.depth) sort_run(run.members, *run.depth);
    }
    return std::move(order_);
  }

 private:
  struct Run {
    std::vector<size_t> members;
    /// Which name of their paths tells the steps apart. Absent while all the paths are equal.
    std::optional<size_t> depth = {};
  };

  bool join_run(Run& run, size_t position) const {
    const std::vector<std::string>& first = paths_[run.members[0]];
    const std::vector<std::string>& path = paths_[position];
    if (path != first) {
      const size_t depth = std::ranges::mismatch(first, path).in1 - first.begin();
      if (first.size() != path.size() || run.depth.value_or(depth) != depth) return false;
      const bool are_files =
          depth + 1 == path.size() && is_file(position) && is_file(run.members[0]);
      if (!may_be_of_one_run(first[depth], path[depth], are_files)) return false;
      // What lies beneath a step may repeat its number, but steps beneath other names are of
      // several runs.
      for (size_t below = depth + 1; below < path.size(); ++below) {
        const bool is_alike = text_before_step(path[depth])
                                  ? Name(first[below]).series() == Name(path[below]).series()
                                  : first[below] == path[below] && !text_before_step(path[below]);
        if (!is_alike) return false;
      }
      run.depth = depth;
    }
    run.members.push_back(position);
    return true;
  }

  [[nodiscard]] bool is_file(size_t position) const {
    return checkpoints_[position]->inventory().is_one_file;
  }

  void sort_run(std::vector<size_t> members, size_t depth) {
    const auto name_at = [&](size_t position) -> const auto& { return paths_[position][depth]; };
    const auto has_step = [&](size_t one) { return text_before_step(name_at(one)).has_value(); };
    // A job may save to a few slots in turn, whose numbers then tell nothing of their age.
    const auto may_be_slot = [&](size_t one) {
      constexpr int64_t kMostSlots = 5;
      const std::vector<int64_t> numbers = Name(name_at(one)).values();
      return numbers.size() == 1 && numbers[0] <= kMostSlots;
    };
    const auto is_earlier = [&](size_t a, size_t b) {
      return names_a_later_step(name_at(b), name_at(a));
    };
    // Several saves within an epoch may all be named for that epoch.
    const auto has_a_twin = [&](size_t one) {
      return std::ranges::any_of(members, [&](size_t other) {
        return name_at(other) != name_at(one) && !is_earlier(one, other) && !is_earlier(other, one);
      });
    };
    const bool names_tell = std::ranges::all_of(members, has_step) &&
                            !std::ranges::all_of(members, may_be_slot) &&
                            std::ranges::none_of(members, has_a_twin);
    if (!names_tell && sort_by_counts(members)) return;

    // Other numbers are taken for steps only where a shell seems to have sorted them as text.
    const auto series_at = [&](size_t one) { return Name(name_at(one)).series(); };
    const bool is_from_a_glob =
        std::ranges::is_sorted(members, {}, name_at) &&
        std::ranges::count(members, series_at(members[0]), series_at) == std::ssize(members);
    if (!is_from_a_glob) std::erase_if(members, std::not_fn(has_step));
    sort_places(members, [&](size_t a, size_t b) {
      if (!is_from_a_glob || is_earlier(a, b) || is_earlier(b, a)) return is_earlier(a, b);
      return natural_less(name_at(a), name_at(b));
    });
  }

  /// Returns false unless all the members have saved counts, and some of these differ.
  bool sort_by_counts(const std::vector<size_t>& members) {
    std::map<size_t, SavedCounts> counts;
    for (const size_t one : members) {
      add_saved_counts(*checkpoints_[one], runtime_, counts[one]);
      if (counts[one].empty()) return false;
    }
    const auto is_earlier = [&](size_t a, size_t b) { return counts_more(counts[b], counts[a]); };
    const auto [earliest, latest] = std::ranges::minmax(members, is_earlier);
    if (!is_earlier(earliest, latest)) return false;
    sort_places(members, is_earlier);
    return true;
  }

  void sort_places(const std::vector<size_t>& places,
                   const std::function<bool(size_t, size_t)>& is_earlier) {
    std::vector<size_t> sorted = places;
    std::ranges::stable_sort(sorted, is_earlier);
    for (size_t i = 0; i < places.size(); ++i) order_[places[i]] = sorted[i];
  }

  std::span<const std::shared_ptr<const Checkpoint>> checkpoints_;
  Runtime runtime_;
  std::vector<std::vector<std::string>> paths_;
  std::vector<size_t> order_;
};

}  // namespace

std::vector<size_t> in_step_order(std::span<const std::shared_ptr<const Checkpoint>> checkpoints,
                                  const Runtime& runtime) {
  return StepSorter(checkpoints, runtime).run();
}

}  // namespace shardkit
