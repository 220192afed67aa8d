#include "shardkit/diff.hpp"

#include <algorithm>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/jobs/open.hpp"
#include "lib/jobs/steps/choice.hpp"
#include "lib/jobs/steps/matching.hpp"
#include "lib/jobs/steps/names.hpp"
#include "lib/jobs/steps/parts.hpp"

namespace shardkit {
namespace {

std::vector<std::string> labels_of(const std::vector<const Part*>& parts) {
  std::vector<std::string> labels;
  for (const Part* part : parts) labels.push_back(part->label());
  return labels;
}

class StepComparison {
 public:
  StepComparison(const Step& a, const Step& b, const CompareOptions& options,
                 const Runtime& runtime)
      : a_(a), b_(b), options_(options), runtime_(runtime) {}

  StepDiffReport run() && {
    PartMatch match = names_a_model(a_.options) ? match_models() : match_parts(a_, b_);
    if (leaves_weights_out(match)) pair_weights(match);
    for (const PartPair& pair : match.pairs) compare_pair(pair);
    for (const CountMismatch& mismatch : match.mismatches) add_mismatch(mismatch);
    if (report_.compared_parts == 0 && report_.differences.empty()) throw_nothing_compared(match);
    warn_of_lone_parts(a_, match.only_in_a);
    warn_of_lone_parts(b_, match.only_in_b);
    for (const Step* step : {&a_, &b_}) {
      for (const Unread& unread : step->unread) {
        warn_unread(step->folder.path_of(unread.name), unread.reason);
      }
    }
    unmatched_.add_to(warnings_);
    report_.warnings = warnings_.listed();
    report_.changed_ranks.assign(changed_ranks_.begin(), changed_ranks_.end());
    return std::move(report_);
  }

 private:
  [[nodiscard]] PartMatch match_models() const {
    return {.pairs = {
                {choose_weights_part(a_, runtime_).part, choose_weights_part(b_, runtime_).part}}};
  }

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
    const ChosenPart a = find_weights_part(a_, runtime_);
    const ChosenPart b = find_weights_part(b_, runtime_);
    const auto is_in_b = [&](const Entry& entry) {
      return b.state_dict->find(entry.key) != nullptr;
    };
    if (a.part == nullptr || b.part == nullptr ||
        std::ranges::none_of(a.state_dict->entries(), is_in_b)) {
      throw_no_match(match);
    }
    match.pairs.insert(match.pairs.begin(), {a.part, b.part});
    std::erase(match.only_in_a, a.part);
    std::erase(match.only_in_b, b.part);
  }

  [[noreturn]] void throw_nothing_compared(const PartMatch& match) const {
    if (match.pairs.empty()) throw_no_match(match);
    throw_cannot_run("nothing could be compared: {}", to_string(warnings_.listed().at(0)));
  }

  [[noreturn]] void throw_no_match(const PartMatch& match) const {
    throw_cannot_run(
        "no parts match for the weights: only {} has {}, and only {} has {}; name one part of each",
        printable(a_.path), summarize_keys(labels_of(match.only_in_a)), printable(b_.path),
        summarize_keys(labels_of(match.only_in_b)));
  }

  void warn_unread(const std::string& path, const std::string& reason) {
    warnings_.add(make_finding(Code::unread, {.file = path, .message = reason}));
  }

  std::shared_ptr<const StateDict> open(const Step& step, const Part& part) {
    const OpenPart opened = open_part(step, part, runtime_);
    if (!opened.selected) {
      warn_unread(part.location.path, opened.refusal);
      return nullptr;
    }
    Findings of_opening;
    for (const Finding& warning : opening_warnings(*opened.selected)) of_opening.add(warning);
    for (const IndexFinding& found : opened.selected->findings()) {
      if (tells_of_missing_values(found.finding)) of_opening.add(found.finding);
    }
    unmatched_.take_from(of_opening);
    warnings_.add(of_opening);
    return opened.selected;
  }

  void compare_pair(const PartPair& pair) {
    const std::shared_ptr<const StateDict> a = open(a_, *pair.a);
    const std::shared_ptr<const StateDict> b = open(b_, *pair.b);
    if (!a || !b) return;
    DiffReport of_part = diff(*a, *b, options_, runtime_);
    for (DetailedDifference& difference : of_part.differences) {
      difference.part = pair.a->name;
      report_.differences.push_back(std::move(difference));
    }
    for (const std::string& file : of_part.stale_files) {
      report_.stale_files.push_back(as_reported(b_, pair.b->prefix + file));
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
      DetailedDifference difference{
          {mismatch.family, DifferenceKind::layout, counts + " model-parallel pieces"}};
      difference.part = mismatch.family;
      report_.differences.push_back(std::move(difference));
    } else {
      warn_of_missing(fmt::format("{} are not compared, since their count differs: {}",
                                  printable(mismatch.family), counts));
    }
  }

  void warn_of_lone_parts(const Step& step, const std::vector<const Part*>& parts) {
    if (parts.empty()) return;
    warn_of_missing(fmt::format("these parts are not compared, since only {} has them: {}",
                                printable(step.path), summarize_names(labels_of(parts))));
  }

  void warn_of_missing(std::string message) {
    Finding warning = make_finding(Code::missing_part, {.message = std::move(message)});
    warning.severity = Severity::warning;
    warnings_.add(std::move(warning));
  }

  const Step& a_;
  const Step& b_;
  const CompareOptions& options_;
  const Runtime& runtime_;
  UnmatchedOptions unmatched_;
  Findings warnings_;
  std::set<int64_t> changed_ranks_;
  StepDiffReport report_;
};

}  // namespace

StepDiffReport diff_steps(const std::string& a, const std::string& b,
                          const OpenOptions& open_options, const CompareOptions& options,
                          const Resources& resources) {
  const Runtime runtime{resources};
  Step first = open_step_at(locate_step(store_for(a, runtime), a), {}, runtime);
  Step second = open_step_at(locate_step(store_for(b, runtime), b), {}, runtime);
  first.options = open_options;
  second.options = open_options;
  // If neither side has flat parameters, the first keeps the option, so that its misuse is
  // reported.
  if (!has_flat_parameters(second)) {
    second.options.flat_params.clear();
  } else if (!has_flat_parameters(first)) {
    first.options.flat_params.clear();
  }
  if (names_a_model(open_options)) {
    see_as_model(first, runtime);
    see_as_model(second, runtime);
  }
  return StepComparison(first, second, options, runtime).run();
}

}  // namespace shardkit
