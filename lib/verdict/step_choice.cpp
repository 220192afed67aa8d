#include "lib/verdict/step_choice.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/verdict/missing_parts.hpp"
#include "lib/verdict/saved_counts.hpp"

namespace shardkit {
namespace {

[[noreturn]] void throw_cannot_judge(const StepSummary& step) {
  const Finding& reason = step.finding.value();
  const bool is_refusal = has_code(reason, Code::unread) && !reason.file;
  throw_cannot_run("cannot judge {}: {}", printable(step.path),
                   is_refusal ? reason.message : to_string(reason));
}

/// A job that saves no optimizer's state resumes all the same, and says nothing.
std::optional<Finding> warn_of_no_optimizer(const KnownStep& step) {
  const Inventory& files = step.inventory;
  const bool is_of_a_job = std::ranges::any_of(files.files, [](const StepFile& file) {
    return frameworks().says_training_state(file.name) != nullptr;
  });
  if (step.has_optimizer || files.is_one_file || !is_of_a_job) return std::nullopt;
  return as_warning(make_finding(
      Code::missing_part,
      {.message = "the step has no optimizer's state, so a job that resumes starts that anew"}));
}

class StepChooser {
 public:
  StepChooser(RunJudge& judge, const RunListing& listing, ValidationLevel level)
      : judge_(judge), listing_(listing), level_(level) {}

  LatestReport choose(const std::function<void(const PassedOver&)>& on_pass_over) {
    LatestReport report;
    for (size_t position = listing_.steps.size(); position-- > 0;) {
      JudgedStep step = judge_.judge(listing_.steps, position, level_);
      if (step.summary.verdict == Verdict::unknown) throw_cannot_judge(step.summary);
      if (step.summary.verdict == Verdict::unsound) {
        report.passed_over.push_back({step.summary.path, step.summary.finding.value()});
        if (on_pass_over) on_pass_over(report.passed_over.back());
        continue;
      }
      require_whole_model(position);
      require_names_in_order(position);
      require_no_later_rival(listing_.steps[position], step);
      if (std::optional<JudgedStep> copy = find_later_copy(listing_.steps[position], step)) {
        step = std::move(*copy);
      }
      report.path = step.summary.path;
      report.warnings = std::move(step.warnings);
      if (const auto warning = warn_of_no_optimizer(*step.known)) {
        report.warnings.push_back(*warning);
      }
      return report;
    }
    require_no_sound_other();
    return report;
  }

 private:
  /// Files that are numbered by their shard look like steps, until their keys are compared.
  void require_whole_model(size_t position) const {
    const RunEntry& entry = listing_.steps[position];
    const Name name(entry.name);
    if (entry.is_folder || name.numbers().empty() || frameworks().counts_steps(name)) return;
    const auto has_other_first_number = [&](const RunEntry& other) {
      return Name(other.name).values().at(0) != name.values()[0];
    };
    const auto before = std::span(listing_.steps).first(position);
    const auto other = std::find_if(before.rbegin(), before.rend(), has_other_first_number);
    if (other == before.rend()) return;
    bool shares_a_key = true;
    refusal_of([&] {
      const std::shared_ptr<const StateDict> own = weights_of(entry);
      const std::shared_ptr<const StateDict> earlier = weights_of(*other);
      if (earlier->incomplete() || earlier->entries().empty()) return;
      shares_a_key = std::ranges::any_of(
          earlier->entries(), [&](const Entry& one) { return own->find(one.key) != nullptr; });
    });
    if (shares_a_key) return;
    throw_cannot_run(
        "{} and {} in {} share no key, so they may be shards of one model; a step must be one file "
        "or one folder, so choose among them with --steps",
        quote(other->name), quote(entry.name), printable(judge_.folder().path()));
  }

  [[nodiscard]] std::shared_ptr<const StateDict> weights_of(const RunEntry& entry) const {
    const std::unique_ptr<const Checkpoint> step = judge_.open(entry);
    if (step->inventory().parts.empty()) throw_cannot_run("it holds no checkpoint");
    return step->readable_view(step->weights()).stored;
  }

  /// Whether the job could resume from `other` as well as from `step`.
  static bool is_as_good(const JudgedStep& other, const JudgedStep& step) {
    return other.known && other.known->has_floating_weights >= step.known->has_floating_weights &&
           other.known->has_optimizer >= step.known->has_optimizer;
  }

  /// Nothing tells whether a later step under another name is of this job or of another.
  void require_no_later_rival(const RunEntry& chosen, const JudgedStep& step) const {
    for (const RunSeries& series : listing_.others) {
      for (auto entry = series.rbegin(); entry != series.rend(); ++entry) {
        const RunEntry& rival = *entry;
        if (!names_a_later_step(rival.name, chosen.name) || is_by_product(rival.name)) break;
        const JudgedStep other = judge_.judge_alone(rival, ValidationLevel::metadata);
        const bool has_only_side_files =
            other.inventory && other.inventory->parts.empty() && other.inventory->unread.empty();
        if (other.summary.verdict == Verdict::unknown && !has_only_side_files) {
          throw_cannot_judge(other.summary);
        }
        if (!is_as_good(other, step)) continue;
        throw_cannot_run(
            "{} in {} is later than {} and may resume the job too, but is not named like the "
            "steps; say which count with --steps",
            quote(rival.name), printable(judge_.folder().path()), quote(chosen.name));
      }
    }
  }

  /// A job script takes "no sound step" for a reason to start from scratch.
  void require_no_sound_other() const {
    std::vector<RunEntry> others = listing_.kept_copies;
    for (const RunSeries& series : listing_.others) {
      others.insert(others.end(), series.rbegin(), series.rend());
    }
    for (const RunEntry& other : others) {
      if (is_by_product(other.name) ||
          !judge_.judge_alone(other, ValidationLevel::metadata).known) {
        continue;
      }
      throw_cannot_run("no step in {} is sound, but {} may resume the job; choose it with --steps",
                       printable(judge_.folder().path()), quote(other.name));
    }
  }

  [[nodiscard]] SavedCounts saved_counts(const RunEntry& entry) const {
    SavedCounts counts;
    refusal_of([&] { add_saved_counts(*judge_.open(entry), judge_.runtime(), counts); });
    return counts;
  }

  /// A job may save to a few slots in turn, whose numbers then tell nothing of their age.
  void require_names_in_order(size_t position) const {
    constexpr int64_t kMostSlots = 5;
    const RunEntry& chosen = listing_.steps[position];
    const std::vector<int64_t> numbers = Name(listing_.steps.back().name).values();
    if (position == 0 || numbers.size() != 1 || numbers[0] > kMostSlots) return;
    const SavedCounts own = saved_counts(chosen);
    for (const RunEntry& other : std::span(listing_.steps).first(own.empty() ? 0 : position)) {
      if (other.is_unfinished || !counts_more(saved_counts(other), own)) continue;
      throw_cannot_run(
          "{} in {} has saved a higher count of steps than {}; choose among them with --steps",
          quote(other.name), printable(judge_.folder().path()), quote(chosen.name));
    }
  }

  /// A trainer that numbers only its best steps keeps the newest under a name such as "last".
  [[nodiscard]] std::optional<JudgedStep> find_later_copy(const RunEntry& chosen,
                                                          const JudgedStep& step) const {
    if (listing_.kept_copies.empty()) return std::nullopt;
    SavedCounts newest = saved_counts(chosen);
    std::optional<JudgedStep> found;
    for (const RunEntry& entry : listing_.kept_copies) {
      const SavedCounts counts = saved_counts(entry);
      if (!counts_more(counts, newest)) continue;
      JudgedStep copy = judge_.judge_alone(entry, level_);
      if (copy.known) judge_.hold_to(std::array{step.known.get()}, copy);
      if (copy.summary.verdict == Verdict::unknown) throw_cannot_judge(copy.summary);
      if (copy.summary.verdict == Verdict::unsound) continue;
      newest = counts;
      found = std::move(copy);
    }
    return found;
  }

  RunJudge& judge_;
  const RunListing& listing_;
  ValidationLevel level_;
};

}  // namespace

LatestReport choose_step(RunJudge& judge, const RunListing& listing, ValidationLevel level,
                         const std::function<void(const PassedOver&)>& on_pass_over) {
  return StepChooser(judge, listing, level).choose(on_pass_over);
}

}  // namespace shardkit
