#include "lib/jobs/validate.hpp"

#include <algorithm>
#include <map>

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/jobs/against.hpp"
#include "lib/jobs/steps/lack.hpp"
#include "lib/jobs/steps/matching.hpp"
#include "lib/jobs/steps/part_check.hpp"
#include "lib/jobs/steps/shape_check.hpp"
#include "lib/jobs/steps/survey.hpp"

namespace shardkit {
namespace {

StateDict only_tensors_of(const StateDict& state_dict) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(state_dict);
  for (const Entry& entry : state_dict.entries()) {
    if (entry.is_tensor) builder.add_entry(entry);
  }
  builder.keep_findings_of(state_dict);
  return std::move(builder).finish();
}

/// A plan stands for one checkpoint, and says nothing of a step's other parts.
bool is_plan(const Step& step) {
  return step.main() != nullptr && !step.main()->state_dict->has_data();
}

class StepChecker {
 public:
  StepChecker(const Step& step, const Step* reference, const ValidateOptions& options,
              const Runtime& runtime)
      : step_(step), reference_(reference), options_(options), runtime_(runtime) {}

  StepFindings run() && {
    if (reference_ != nullptr) match_reference();
    for (const Part& part : step_.parts) check(part);
    unmatched_.add_to(result_.findings);
    for (const Finding& finding : missing_) result_.findings.add(finding);
    if (runtime_.team->leads()) check_step_shape(step_, result_.findings);
    step_.folder.store().require_unchanged();

    if (weights_have_data_) result_.no_weights.reset();
    if (refusal_ && !broadcast(*runtime_.team, result_.findings.has_errors())) {
      throw Error(*refusal_);
    }
    return std::move(result_);
  }

 private:
  void match_reference() {
    const PartMatch match = match_parts(step_, *reference_);
    for (const PartPair& pair : match.pairs) counterparts_[pair.a] = pair.b;
    if (!match.pairs.empty() && (is_plan(step_) || is_plan(*reference_))) return;
    missing_ = find_missing_parts(step_, match, "the reference");
    if (options_.allow_partial) {
      for (Finding& finding : missing_) finding.severity = Severity::warning;
    }
    // A conversion has the side files of its own format, and one file has none.
    const auto is_alike = [](const PartPair& pair) { return pair.a->format == pair.b->format; };
    if (step_.is_one_file || !std::ranges::all_of(match.pairs, is_alike)) return;
    for (Finding& lost : find_lost_side_files(step_, *reference_, match, "the reference")) {
      lost.severity = Severity::warning;
      missing_.push_back(std::move(lost));
    }
  }

  void check(const Part& part) {
    const OpenPart open = open_part(step_, part, runtime_);
    Findings findings = check_part(part, open, options_.level, runtime_);
    if (open.selected) {
      unmatched_.take_from(findings);
      ++result_.part_count;
      result_.key_count += std::ssize(open.selected->entries());
      check_against_counterpart(part, *open.selected, findings);
    }
    note_what_it_holds(part, open);
    findings.edit([&](Finding& finding) { place_in_step(step_, part, finding); });
    result_.findings.add(findings);
  }

  void check_against_counterpart(const Part& part, const StateDict& state_dict,
                                 Findings& findings) const {
    const auto counterpart = counterparts_.find(&part);
    if (counterpart == counterparts_.end()) return;
    // A job loads such a file whole, so its sampler or scheduler may well have other keys than
    // before.
    const bool is_state_file = part.is_one_file && !part.is_main && !counterpart->second->is_main;
    const bool is_not_meant = part.kind == PartKind::per_rank ||
                              (step_.main() != nullptr && !step_.options.rename.empty());
    if (is_state_file && is_not_meant) return;
    const OpenPart wanted = open_part(*reference_, *counterpart->second, runtime_);
    if (!wanted.selected) {
      findings.add(make_finding(
          Code::unread, {.message = "the reference's part cannot be read: " + wanted.refusal}));
    } else if (is_state_file) {
      check_against(state_dict, only_tensors_of(*wanted.selected), options_.allow_partial, runtime_,
                    findings);
    } else {
      check_against(state_dict, *wanted.selected, options_.allow_partial, runtime_, findings);
    }
  }

  void note_what_it_holds(const Part& part, const OpenPart& open) {
    // Beside a main part, only an engine's folder can have the weights too.
    const bool may_hold_weights =
        part.is_main || (part.may_hold_weights() && (step_.main() == nullptr || !part.is_one_file));
    if (!open.stored) {
      weights_have_data_ = weights_have_data_ || may_hold_weights;
      // With no main part, a verdict on the rest would pass for one on the model or its optimizer.
      const bool is_needed = step_.main() == nullptr &&
                             (!part.is_one_file || (may_hold_weights && !has_folder_part()));
      if (is_needed && !refusal_) {
        refusal_ = fmt::format("cannot read {}: {}", printable(part.location.path), open.refusal);
      }
    } else if (may_hold_weights && holds_no_data(*open.stored)) {
      result_.no_weights = make_finding(Code::no_data, {.file = as_reported(step_, part.label()),
                                                        .message = "the weights hold no data"});
    } else if (may_hold_weights && std::ranges::any_of(open.stored->entries(), &Entry::is_tensor)) {
      weights_have_data_ = true;
    }
  }

  [[nodiscard]] bool has_folder_part() const {
    return !std::ranges::all_of(step_.parts, &Part::is_one_file);
  }

  const Step& step_;
  const Step* reference_;
  const ValidateOptions& options_;
  const Runtime& runtime_;
  std::map<const Part*, const Part*> counterparts_;
  std::vector<Finding> missing_;
  UnmatchedOptions unmatched_;
  bool weights_have_data_ = false;
  std::optional<std::string> refusal_;
  StepFindings result_;
};

ValidationReport make_report(const Findings& findings, const ValidateOptions& options) {
  ValidationReport report{.findings = findings.errors(), .totals = findings.totals()};
  for (const Finding& finding : findings.listed()) {
    if (finding.severity != Severity::warning) continue;
    if (std::ranges::count(options.ignore, finding.code) == 0) {
      report.findings.push_back(finding);
    } else if (std::ranges::count(report.findings, finding.code, &Finding::code) == 0) {
      report.totals.erase(finding.code);
    } else {
      // The code has errors too, and they stay.
      --report.totals[finding.code];
    }
  }
  report.ok = options.strict ? report.findings.empty() : !findings.has_errors();
  return report;
}

}  // namespace

StepFindings check_step(const Step& step, const Step* reference, const ValidateOptions& options,
                        const Runtime& runtime) {
  return StepChecker(step, reference, options, runtime).run();
}

ValidationReport run_validation(const StateDict& state_dict, const ValidateOptions& options,
                                const Runtime& runtime) {
  std::optional<Step> reference;
  if (options.against != nullptr) {
    // A caller who gives a checkpoint as the reference asks about its keys, and not about the
    // other parts or the side files of its step.
    reference = step_around(*options.against, runtime);
    reference->parts.resize(1);
    reference->files.clear();
  }
  return make_report(check_step(step_around(state_dict, runtime), reference ? &*reference : nullptr,
                                options, runtime)
                         .findings,
                     options);
}

ValidationReport validate(const StateDict& state_dict, const ValidateOptions& options,
                          const Resources& resources) {
  return run_validation(state_dict, options, make_runtime(resources, options.team));
}

StepValidation validate_step(const Step& step, const Step* reference,
                             const ValidateOptions& options, const Resources& resources) {
  const StepFindings checked =
      check_step(step, reference, options, make_runtime(resources, options.team));
  StepValidation report{make_report(checked.findings, options)};
  report.path = step.main() != nullptr ? step.main()->location.path : step.path;
  report.part_count = checked.part_count;
  report.key_count = checked.key_count;
  report.has_data = !is_plan(step);
  return report;
}

}  // namespace shardkit
