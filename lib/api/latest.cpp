#include "shardkit/latest.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/read/previews.hpp"
#include "lib/verdict/missing_parts.hpp"
#include "lib/verdict/run_judge.hpp"

namespace shardkit {
namespace {

RunListing list_for(RunJudge& judge, const RunOptions& options) {
  return list_run(judge.folder(), options.steps,
                  [&](const RunSeries& series) { return judge.can_resume(series); });
}

std::vector<std::string> names_of_others(const RunListing& listing) {
  std::vector<std::string> names;
  for (const RunSeries& series : listing.others) {
    for (const RunEntry& entry : series) names.push_back(entry.name);
  }
  return names;
}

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

class LatestFinder {
 public:
  LatestFinder(const std::string& path, const RunOptions& options, const Runtime& runtime)
      : runtime_(runtime),
        level_(options.level.value_or(ValidationLevel::deep)),
        judge_(path, options, runtime),
        listing_(list_for(judge_, options)) {}

  LatestReport find(const std::function<void(const PassedOver&)>& on_pass_over) {
    LatestReport report{.others = names_of_others(listing_)};
    for (size_t position = listing_.steps.size(); position-- > 0;) {
      JudgedStep step = judge_.judge(listing_.steps, position, level_);
      if (step.summary.verdict == Verdict::unknown) throw_cannot_judge(step.summary);
      if (step.summary.verdict == Verdict::unsound) {
        report.passed_over.push_back({step.summary.path, step.summary.finding.value()});
        if (on_pass_over) on_pass_over(report.passed_over.back());
        continue;
      }
      require_whole_model(position);
      require_no_later_rival(listing_.steps[position], step);
      if (std::optional<JudgedStep> copy = find_later_copy(listing_.steps[position], step)) {
        step = std::move(*copy);
      }
      report.path = step.summary.path;
      report.warnings = std::move(step.warnings);
      if (const auto warning = warn_of_no_optimizer(*step.known))
        report.warnings.push_back(*warning);
      break;
    }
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
        if (!other.known) continue;
        if (!is_as_good(other, step)) break;
        throw_cannot_run(
            "{} in {} is later than {} and may resume the job too, but is not named like the "
            "steps; "
            "say which count with --steps",
            quote(rival.name), printable(judge_.folder().path()), quote(chosen.name));
      }
    }
  }

  /// The number of its step, as the job saved it among the weights' entries.
  [[nodiscard]] std::optional<int64_t> saved_step_number(const RunEntry& entry) const {
    std::optional<int64_t> number;
    refusal_of([&] {
      const std::shared_ptr<const StateDict> state_dict = weights_of(entry);
      for (const std::string& key : frameworks().words(WordList::step_key)) {
        if (!number) number = parse_integer(value_as_text(*state_dict, key, runtime_).value_or(""));
      }
    });
    return number;
  }

  /// A trainer that numbers only its best steps keeps the newest under a name such as "last".
  [[nodiscard]] std::optional<JudgedStep> find_later_copy(const RunEntry& chosen,
                                                          const JudgedStep& step) const {
    std::optional<int64_t> newest =
        listing_.kept_copies.empty() ? std::nullopt : saved_step_number(chosen);
    if (!newest) return std::nullopt;
    std::optional<JudgedStep> found;
    for (const RunEntry& entry : listing_.kept_copies) {
      const std::optional<int64_t> number = saved_step_number(entry);
      if (number <= newest) continue;
      JudgedStep copy = judge_.judge_alone(entry, level_);
      if (copy.known) judge_.hold_to(std::array{step.known.get()}, copy);
      if (copy.summary.verdict == Verdict::unknown) throw_cannot_judge(copy.summary);
      if (copy.summary.verdict == Verdict::unsound) continue;
      newest = number;
      found = std::move(copy);
    }
    return found;
  }

  const Runtime& runtime_;
  ValidationLevel level_;
  RunJudge judge_;
  RunListing listing_;
};

}  // namespace

LatestReport find_latest(const std::string& run_folder, const RunOptions& options,
                         const Resources& resources,
                         const std::function<void(const PassedOver&)>& on_pass_over) {
  const Runtime runtime{resources};
  return LatestFinder(run_folder, options, runtime).find(on_pass_over);
}

RunReport list_steps(const std::string& run_folder, const RunOptions& options,
                     const Resources& resources) {
  const Runtime runtime{resources};
  RunJudge judge(run_folder, options, runtime);
  const RunListing listing = list_for(judge, options);
  RunReport report{.others = names_of_others(listing)};
  for (size_t position = 0; position < listing.steps.size(); ++position) {
    try {
      const ValidationLevel level = options.level.value_or(ValidationLevel::headers);
      report.steps.push_back(judge.judge(listing.steps, position, level).summary);
    } catch (const IoError& error) {
      runtime.check_cancelled();
      report.steps.push_back({.path = judge.folder().path_of(listing.steps[position].name),
                              .verdict = Verdict::unknown,
                              .finding = make_finding(Code::unread, {.message = error.what()})});
    }
  }
  return report;
}

}  // namespace shardkit
