#include "lib/verdict/earlier_steps.hpp"

#include <algorithm>
#include <map>

#include "lib/base/text.hpp"
#include "lib/verdict/missing_parts.hpp"

namespace shardkit {
namespace {

/// Parts, or side files of training state, whose names differ only in their numbers.
struct FileSeries {
  std::string shown;
  const Part* member = nullptr;  ///< Null for side files.
  int64_t count = 0;
  int64_t largest_bytes = 0;
};

std::map<std::string, FileSeries> series_in_step(const Inventory& step) {
  std::map<std::string, FileSeries> all;
  const auto add = [&](const std::string& path, const Part* part, int64_t bytes) {
    if (is_by_product(path)) return;
    const Name name(path);
    FileSeries& series = all[name.series()];
    series = {name.shown_series(), part, series.count + 1, std::max(series.largest_bytes, bytes)};
  };
  for (const Part& part : step.parts) add(part.name, &part, part.bytes);
  for (const StepFile& file : step.files) {
    const bool is_state = frameworks().says_training_state(file.name) != nullptr;
    if (file.role == StepFile::Role::side && is_state) add(file.name, nullptr, file.size);
  }
  return all;
}

std::optional<int> world_size_of(const Inventory& step) {
  std::optional<int> largest;
  for (const Part& part : step.parts) largest = std::max(largest, part.world_size);
  return largest;
}

/// Whether the fewer files are at least halfway to the size that the same data would give them.
bool have_grown(const FileSeries& fewer, const FileSeries& before) {
  return 2 * fewer.largest_bytes * fewer.count >=
         before.largest_bytes * (fewer.count + before.count);
}

bool is_training_state(const Part& part) { return !part.may_hold_weights(); }

/// Holds a step to one earlier step.
class LackFinder {
 public:
  LackFinder(const KnownStep& step, const KnownStep& earlier)
      : known_(step),
        known_earlier_(earlier),
        step_(step.inventory),
        earlier_(earlier.inventory),
        earlier_name_(printable(name_of(earlier_.path))),
        match_(match_parts(step_, earlier_)) {}

  /// Training state and end markers.
  [[nodiscard]] std::vector<Lack> of_state() const {
    std::vector<Lack> lacks;
    for (const Part* part : match_.only_in_b) {
      if (!is_training_state(*part) || is_by_product(part->name)) continue;
      // A job that has gone on under another engine saves its optimizer under another name.
      const auto is_new_optimizer = [](const Part* other) {
        return other->role == PartRole::optimizer;
      };
      const bool may_be_renamed = part->role == PartRole::optimizer &&
                                  std::ranges::any_of(match_.only_in_a, is_new_optimizer);
      lacks.push_back({lost_part(*part), may_be_renamed});
    }
    if (const auto lost = find_lost_rank_files(match_, earlier_name_)) lacks.push_back({*lost});
    for (const Finding& lost : find_lost_side_files(step_, earlier_, match_, earlier_name_)) {
      if (!is_config(lost)) lacks.push_back({lost});
    }
    if (known_earlier_.has_optimizer && !known_.has_optimizer) {
      lacks.push_back({make_finding(
          Code::missing_part,
          {.message = earlier_name_ + " has an optimizer's state, and the step does not"})});
    }
    return lacks;
  }

  /// Parts that may hold weights, and their configs.
  [[nodiscard]] std::vector<Lack> of_weights() const {
    std::vector<Lack> lacks;
    for (const Part* part : match_.only_in_b) {
      if (is_training_state(*part) || is_by_product(part->name)) continue;
      const bool is_known = earlier_.is_needed(part->name) || has_empty_folder(*part) ||
                            (part->role == PartRole::weights && is_surely_of_the_job(*part));
      if (is_known) {
        lacks.push_back({lost_part(*part)});
      } else if (part->role == PartRole::weights && !has_end_marker()) {
        lacks.push_back({lost_part(*part), /*is_in_doubt=*/true});
      }
    }
    for (const Finding& lost : find_lost_side_files(step_, earlier_, match_, earlier_name_)) {
      if (is_config(lost)) lacks.push_back({lost});
    }
    return lacks;
  }

  /// The last ranks' files, whose loss only the counts show.
  [[nodiscard]] std::vector<Lack> of_ranks() const {
    std::vector<Lack> lacks;
    const std::map<std::string, FileSeries> present = series_in_step(step_);
    for (const auto& [name, before] : series_in_step(earlier_)) {
      const auto now = present.find(name);
      const bool is_of_ranks =
          before.member == nullptr || before.member->kind != PartKind::ordinary;
      if (!is_of_ranks || now == present.end() || now->second.count >= before.count) continue;
      if (std::optional<Lack> lack = judge_fewer(now->second, before)) lacks.push_back(*lack);
    }
    return lacks;
  }

 private:
  static bool is_config(const Finding& lost) {
    return frameworks().says(Named::config, lost.file.value_or("")) != nullptr;
  }

  [[nodiscard]] bool is_surely_of_the_job(const Part& part) const {
    const bool is_export = is_a_model(*part.location.format) && part.name != ".";
    return !known_.has_floating_weights ||
           (!is_export &&
            (!part.is_one_file || frameworks().has_word(WordList::weights, Name(part.name))));
  }

  [[nodiscard]] bool has_empty_folder(const Part& part) const {
    return std::ranges::count(step_.empty_folders, part.name) > 0;
  }

  [[nodiscard]] bool has_end_marker() const {
    return std::ranges::any_of(step_.files, [](const StepFile& file) {
      return file.name == name_of(file.name) &&
             frameworks().says(Named::marker, file.name) != nullptr;
    });
  }

  [[nodiscard]] Finding lost_part(const Part& part) const {
    if (has_empty_folder(part)) {
      return make_finding(Code::missing_metadata,
                          {.file = part.name, .message = "the folder holds no files"});
    }
    return make_finding(
        Code::missing_part,
        {.file = part.label(), .message = earlier_name_ + " has this part, and the step does not"});
  }

  /// Nothing if the job has simply gone on with fewer ranks.
  [[nodiscard]] std::optional<Lack> judge_fewer(const FileSeries& now,
                                                const FileSeries& before) const {
    const Finding lost = make_finding(
        Code::missing_part,
        {.file = before.shown,
         .message = fmt::format("the step has {} of these per-rank files, and {} has {}", now.count,
                                earlier_name_, before.count)});
    if (known_.has_rank_hole && !known_earlier_.has_rank_hole) return Lack{lost};
    if (world_size_of(earlier_) == before.count && world_size_of(step_)) {
      return world_size_of(step_) > now.count ? std::optional(Lack{lost}) : std::nullopt;
    }
    const Part* member = before.member;
    if (member == nullptr || have_grown(now, before)) return std::nullopt;
    if (member->kind == PartKind::piece || are_the_weights(*member)) return Lack{lost};
    // Each rank may have saved a whole copy of the optimizer, which does not grow.
    if (member->role == PartRole::optimizer) return Lack{lost, /*is_in_doubt=*/true};
    return std::nullopt;
  }

  /// Whether the series of `member` has the model by its name, or is all that may have it.
  [[nodiscard]] bool are_the_weights(const Part& member) const {
    const Name name(member.name);
    return member.may_hold_weights() && (frameworks().has_word(WordList::weights, name) ||
                                         std::ranges::all_of(earlier_.parts, [&](const Part& part) {
                                           return !part.may_hold_weights() ||
                                                  Name(part.name).series() == name.series();
                                         }));
  }

  const KnownStep& known_;
  const KnownStep& known_earlier_;
  const Inventory& step_;
  const Inventory& earlier_;
  std::string earlier_name_;
  PartMatch match_;
};

}  // namespace

std::optional<Lack> find_lack(const KnownStep& step, std::span<const KnownStep* const> earlier) {
  if (earlier.empty()) return std::nullopt;
  const LackFinder nearest(step, *earlier[0]);
  std::vector<Lack> lacks = nearest.of_weights();
  if (earlier.size() > 1) {
    const std::vector<Lack> before = LackFinder(step, *earlier[1]).of_weights();
    const auto series_of = [](const Lack& lack) {
      return Name(lack.finding.file.value()).series();
    };
    std::erase_if(lacks, [&](const Lack& lack) {
      return std::ranges::count(before, series_of(lack), series_of) == 0;
    });
  }
  for (const KnownStep* one : earlier) {
    std::ranges::copy(LackFinder(step, *one).of_state(), std::back_inserter(lacks));
  }
  std::ranges::copy(nearest.of_ranks(), std::back_inserter(lacks));
  if (lacks.empty()) return std::nullopt;
  // The first that is sure, or else the first.
  return *std::ranges::min_element(lacks, {}, &Lack::is_in_doubt);
}

std::optional<std::string> find_index_that_may_fit(const Inventory& step,
                                                   const std::string& lost_index,
                                                   const Inventory& earlier) {
  const StepFile* index = earlier.find_file(lost_index);
  if (index == nullptr || index->role != StepFile::Role::in_part) return std::nullopt;
  const bool are_alike = std::ranges::all_of(earlier.files, [&](const StepFile& file) {
    if (file.part != index->part || &file == index) return true;
    const StepFile* own = step.find_file(file.name);
    return own != nullptr && own->size == file.size;
  });
  return are_alike ? std::optional(earlier.folder.path_of(lost_index)) : std::nullopt;
}

}  // namespace shardkit
