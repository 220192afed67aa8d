#include "shardkit/compare.hpp"

#include <algorithm>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/compare/comparison.hpp"
#include "lib/inventory/matching.hpp"
#include "lib/verdict/checks.hpp"

namespace shardkit {
namespace {

std::vector<std::string> labels_of(const std::vector<const Part*>& parts) {
  std::vector<std::string> labels;
  for (const Part* part : parts) labels.push_back(part->label());
  return labels;
}

class StepComparison {
 public:
  StepComparison(const Checkpoint& a, const Checkpoint& b, const CompareOptions& options,
                 const Runtime& runtime)
      : a_(a), b_(b), options_(options), runtime_(runtime) {}

  DiffReport run() && {
    PartMatch match = names_a_model(a_.options()) || names_a_model(b_.options())
                          ? PartMatch{.pairs = {{&a_.weights(), &b_.weights()}}}
                          : match_parts(a_.inventory(), b_.inventory());
    if (leaves_weights_out(match)) pair_weights(match);
    for (const PartPair& pair : match.pairs) compare_pair(pair);
    for (const CountMismatch& mismatch : match.mismatches) add_mismatch(mismatch);
    if (report_.compared_parts == 0 && report_.differences.empty()) throw_nothing_compared(match);
    warn_of_lone_parts(a_, match.only_in_a);
    warn_of_lone_parts(b_, match.only_in_b);
    for (const Inventory* step : {&a_.inventory(), &b_.inventory()}) {
      for (const Finding& unread : step->unread) {
        warn_unread(step->folder.path_of(unread.file.value()), unread.message);
      }
    }
    unmatched_.report(warnings_);
    report_.warnings = warnings_.listed();
    report_.changed_ranks.assign(changed_ranks_.begin(), changed_ranks_.end());
    return std::move(report_);
  }

 private:
  /// Whether both sides have weights and no pair does. A comparison of only the schedulers, say,
  /// must not pass for one of the models.
  static bool leaves_weights_out(const PartMatch& match) {
    return std::ranges::any_of(match.only_in_a, &Part::may_hold_weights) &&
           std::ranges::any_of(match.only_in_b, &Part::may_hold_weights) &&
           std::ranges::none_of(match.pairs,
                                [](const PartPair& pair) { return pair.a->may_hold_weights(); });
  }

  /// Pairs the parts that hold the weights if they share a key, since an export has its source's
  /// keys under another part's name.
  void pair_weights(PartMatch& match) const {
    const PartPair pair{a_.find_weights(), b_.find_weights()};
    if (pair.a == nullptr || pair.b == nullptr) throw_no_match(match);
    const PartView b = b_.readable_view(*pair.b);
    const auto is_in_b = [&](const Entry& entry) { return b.shown->find(entry.key) != nullptr; };
    if (std::ranges::none_of(a_.readable_view(*pair.a).shown->entries(), is_in_b)) {
      throw_no_match(match);
    }
    match.pairs.insert(match.pairs.begin(), pair);
    std::erase(match.only_in_a, pair.a);
    std::erase(match.only_in_b, pair.b);
  }

  [[noreturn]] void throw_nothing_compared(const PartMatch& match) const {
    if (match.pairs.empty()) throw_no_match(match);
    throw_cannot_run("nothing could be compared: {}", to_string(warnings_.listed().at(0)));
  }

  [[noreturn]] void throw_no_match(const PartMatch& match) const {
    throw_cannot_run(
        "no parts match for the weights: only {} has {}, and only {} has {}; name one part of each",
        printable(step_path(a_)), summarize_keys(labels_of(match.only_in_a)),
        printable(step_path(b_)), summarize_keys(labels_of(match.only_in_b)));
  }

  void warn_unread(const std::string& path, const std::string& reason) {
    warnings_.add(make_finding(Code::unread, {.file = path, .message = reason}));
  }

  std::shared_ptr<const StateDict> open(const Checkpoint& checkpoint, const Part& part) {
    const PartView view = checkpoint.view(part);
    if (!view.shown) {
      warn_unread(part.location.path, view.refusal);
      return nullptr;
    }
    warn_of_opening(view, unmatched_, warnings_);
    for (const IndexFinding& found : view.shown->findings()) {
      if (tells_of_missing_values(found.finding)) warnings_.add(found.finding);
    }
    return view.shown;
  }

  void compare_pair(const PartPair& pair) {
    const std::shared_ptr<const StateDict> a = open(a_, *pair.a);
    const std::shared_ptr<const StateDict> b = open(b_, *pair.b);
    if (!a || !b) return;
    DiffReport of_part = run_comparison(*a, *b, options_, runtime_);
    for (Difference& difference : of_part.differences) {
      difference.part = pair.a->name;
      report_.differences.push_back(std::move(difference));
    }
    for (const std::string& file : of_part.stale_files) {
      report_.stale_files.push_back(pair.b->prefix + file);
    }
    changed_ranks_.insert(of_part.changed_ranks.begin(), of_part.changed_ranks.end());
    report_.change += of_part.change;
    report_.moved_bytes += of_part.moved_bytes;
    report_.compared_keys += of_part.compared_keys;
    ++report_.compared_parts;
  }

  void add_mismatch(const CountMismatch& mismatch) {
    const std::string counts = fmt::format("{} -> {}", mismatch.in_a, mismatch.in_b);
    if (mismatch.kind == PartKind::piece) {
      report_.differences.push_back({.key = mismatch.series,
                                     .kind = DifferenceKind::layout,
                                     .message = counts + " model-parallel pieces",
                                     .part = mismatch.series});
    } else {
      warn_of_missing(fmt::format("{} are not compared, since their count differs: {}",
                                  printable(mismatch.series), counts));
    }
  }

  void warn_of_lone_parts(const Checkpoint& checkpoint, const std::vector<const Part*>& parts) {
    if (parts.empty()) return;
    warn_of_missing(fmt::format("these parts are not compared, since only {} has them: {}",
                                printable(step_path(checkpoint)),
                                summarize_names(labels_of(parts))));
  }

  void warn_of_missing(std::string message) {
    warnings_.add(as_warning(make_finding(Code::missing_part, {.message = std::move(message)})));
  }

  const Checkpoint& a_;
  const Checkpoint& b_;
  const CompareOptions& options_;
  const Runtime& runtime_;
  UnmatchedInAll unmatched_;
  Findings warnings_;
  std::set<int64_t> changed_ranks_;
  DiffReport report_;
};

}  // namespace

DiffReport compare(const Checkpoint& a, const Checkpoint& b, const CompareOptions& options,
                   const Resources& resources) {
  return StepComparison(a, b, options, Runtime{resources}).run();
}

}  // namespace shardkit
