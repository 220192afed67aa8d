#include "lib/verdict/earlier_steps.hpp"

#include <algorithm>
#include <map>

#include "lib/base/text.hpp"
#include "lib/verdict/missing_parts.hpp"

namespace shardkit {
namespace {

using Weight = Lack::Weight;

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
    if (is_loose_state(step, file)) add(file.name, nullptr, file.size);
  }
  return all;
}

/// Whether the fewer files are at least halfway to the size that the same data would give them.
bool have_grown(const FileSeries& fewer, const FileSeries& before) {
  return 2 * fewer.largest_bytes * fewer.count >=
         before.largest_bytes * (fewer.count + before.count);
}

bool is_sharded(const Part& part) { return part.world_size > 1 || part.is_locked_to_ranks(); }

/// Holds a step to one earlier step.
class LackFinder {
 public:
  LackFinder(const KnownStep& step, const KnownStep& earlier)
      : known_(step),
        known_earlier_(earlier),
        step_(step.inventory),
        earlier_(earlier.inventory),
        earlier_name_(printable(name_of(earlier_.path))),
        match_(match_parts(step_, earlier_)),
        series_(series_in_step(step_)) {}

  /// An optimizer's state, and the marks that a save has ended.
  [[nodiscard]] std::vector<Lack> of_essentials() const {
    std::vector<Lack> lacks;
    for (const Finding& lost : find_lost_markers(step_, earlier_, earlier_name_)) {
      // A step with another marker has ended, and the lost one may be that of an upload.
      const bool is_second = lost.file == name_of(lost.file.value()) && has_end_marker(step_);
      lacks.push_back({lost, is_second ? Weight::in_doubt : Weight::sure});
    }
    if (known_earlier_.has_optimizer && !known_.has_optimizer) {
      const auto part = std::ranges::find(match_.only_in_b, PartRole::optimizer, &Part::role);
      lacks.push_back({part != match_.only_in_b.end()
                           ? lost_part(**part)
                           : make_finding(Code::missing_part,
                                          {.message = earlier_name_ + " has an optimizer's state, "
                                                                      "and the step does not"})});
    }
    return lacks;
  }

  /// Other parts, and the side files that a job needs.
  [[nodiscard]] std::vector<Lack> of_the_rest() const {
    std::vector<Lack> lacks;
    std::set<std::string> lost_series;
    for (const Part* part : match_.only_in_b) {
      if (is_by_product(part->name) || is_one_of_ranks(*part)) continue;
      if (!lost_series.insert(Name(part->name).series()).second) continue;
      lacks.push_back({lost_part(*part), weigh(*part)});
    }
    if (const auto lost = find_lost_rank_files(match_, earlier_name_)) lacks.push_back({*lost});
    for (const Finding& lost : find_lost_side_files(step_, earlier_, match_, earlier_name_)) {
      lacks.push_back({lost});
    }
    return lacks;
  }

  /// The last ranks' files, whose loss only the counts show.
  [[nodiscard]] std::vector<Lack> of_ranks() const {
    std::vector<Lack> lacks;
    for (const auto& [name, before] : series_in_step(earlier_)) {
      const auto now = series_.find(name);
      if (now == series_.end() || now->second.count >= before.count) continue;
      if (before.member != nullptr && !is_one_of_ranks(*before.member)) continue;
      if (std::optional<Lack> lack = judge_fewer(now->second, before)) lacks.push_back(*lack);
    }
    return lacks;
  }

 private:
  /// Whether the step has files like this part of the earlier one, whose numbers may be ranks.
  [[nodiscard]] bool is_one_of_ranks(const Part& part) const {
    const bool is_numbered_state =
        part.is_one_file && !part.may_hold_weights() && !earlier_.is_needed(part.name);
    return (part.kind != PartKind::ordinary || is_numbered_state) &&
           series_.contains(Name(part.name).series());
  }

  [[nodiscard]] Weight weigh(const Part& part) const {
    if (earlier_.is_needed(part.name) || has_empty_folder(part)) return Weight::sure;
    return part.may_hold_weights() ? weigh_weights(part) : weigh_state(part);
  }

  [[nodiscard]] Weight weigh_state(const Part& part) const {
    // State that lies with other weights which the step lacks too shares their fate.
    for (const Part* other : match_.only_in_b) {
      if (other->may_hold_weights() && !part.prefix.empty() && other->prefix == part.prefix) {
        return weigh_weights(*other);
      }
    }
    // A job that has gone on under another engine saves its optimizer under another name.
    const auto is_new_optimizer = [](const Part* other) {
      return other->role == PartRole::optimizer &&
             frameworks().says(Named::unfinished, other->name) == nullptr;
    };
    const bool may_be_renamed =
        part.role == PartRole::optimizer && std::ranges::any_of(match_.only_in_a, is_new_optimizer);
    return may_be_renamed ? Weight::in_doubt : Weight::sure;
  }

  [[nodiscard]] Weight weigh_weights(const Part& part) const {
    const bool is_own = part.role == PartRole::weights;
    if (is_own && (!known_.has_floating_weights || is_sharded(part))) return Weight::sure;
    // Whole tensors beside sharded weights, or in a folder of their own, are an export.
    const bool has_sharded_weights = std::ranges::any_of(
        step_.parts, [](const Part& one) { return one.may_hold_weights() && is_sharded(one); });
    if (has_sharded_weights || (!is_own && !part.prefix.empty())) return Weight::remark;
    if (is_own && part.name == ".") return has_end_marker(step_) ? Weight::sure : Weight::in_doubt;
    const bool may_be_trained = known_earlier_.parts_with_parameters.contains(part.name) ||
                                (is_own && !has_end_marker(step_));
    return may_be_trained ? Weight::in_doubt : Weight::remark;
  }

  [[nodiscard]] bool has_empty_folder(const Part& part) const {
    return std::ranges::count(step_.empty_folders, part.name) > 0;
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
    if (earlier_.world_size() == before.count && step_.world_size()) {
      return step_.world_size() > now.count ? std::optional(Lack{lost}) : std::nullopt;
    }
    const Part* member = before.member;
    if (member == nullptr || have_grown(now, before)) return std::nullopt;
    const Name name(member->name);
    const bool has_model =
        member->may_hold_weights() && frameworks().has_word(WordList::weights, name);
    if (member->kind == PartKind::piece || has_model) return Lack{lost};
    // Each rank may have saved a whole copy, which does not grow.
    const bool is_all_there_is = std::ranges::all_of(earlier_.parts, [&](const Part& part) {
      return !part.may_hold_weights() || Name(part.name).series() == name.series();
    });
    if (member->role == PartRole::optimizer || is_all_there_is) return Lack{lost, Weight::in_doubt};
    return std::nullopt;
  }

  const KnownStep& known_;
  const KnownStep& known_earlier_;
  const Inventory& step_;
  const Inventory& earlier_;
  std::string earlier_name_;
  PartMatch match_;
  std::map<std::string, FileSeries> series_;
};

}  // namespace

std::optional<Lack> find_lack(const KnownStep& step, std::span<const KnownStep* const> earlier) {
  if (earlier.empty()) return std::nullopt;
  std::vector<Lack> lacks;
  std::vector<const KnownStep*> whole;
  for (const KnownStep* one : earlier) {
    std::ranges::copy(LackFinder(step, *one).of_essentials(), std::back_inserter(lacks));
    const auto has_more = [&](const KnownStep* other) {
      return other != one && !LackFinder(*one, *other).of_essentials().empty();
    };
    if (std::ranges::none_of(earlier, has_more)) whole.push_back(one);
  }
  if (whole.empty()) whole.push_back(earlier[0]);

  const LackFinder nearest(step, *whole[0]);
  const std::vector<Lack> before = LackFinder(step, *whole[whole.size() > 1 ? 1 : 0]).of_the_rest();
  const auto series_of = [](const Lack& lack) { return Name(lack.finding.file.value()).series(); };
  for (const Lack& lack : nearest.of_the_rest()) {
    if (std::ranges::count(before, series_of(lack), series_of) > 0) lacks.push_back(lack);
  }
  std::ranges::copy(nearest.of_ranks(), std::back_inserter(lacks));
  if (lacks.empty()) return std::nullopt;
  return *std::ranges::min_element(lacks, {}, &Lack::weight);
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
