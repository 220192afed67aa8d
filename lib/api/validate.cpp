#include "shardkit/validate.hpp"

#include <algorithm>

#include "lib/verdict/checks.hpp"

namespace shardkit {
namespace {

ValidationReport make_report(const Findings& findings, const ValidateOptions& options) {
  ValidationReport report{.findings = findings.errors(), .totals = findings.totals()};
  for (const Severity severity : {Severity::warning, Severity::note}) {
    for (const Finding& finding : findings.listed()) {
      if (finding.severity != severity) continue;
      if (std::ranges::count(options.ignore, finding.code) == 0) {
        report.findings.push_back(finding);
      } else if (std::ranges::count(report.findings, finding.code, &Finding::code) == 0) {
        report.totals.erase(finding.code);
      } else {
        // The code has errors too, and they stay.
        --report.totals[finding.code];
      }
    }
  }
  const bool has_warnings =
      std::ranges::count(report.findings, Severity::warning, &Finding::severity) > 0;
  report.ok = !findings.has_errors() && !(options.strict && has_warnings);
  return report;
}

}  // namespace

ValidationReport validate(const Checkpoint& checkpoint, const ValidateOptions& options,
                          const Resources& resources) {
  const StepFindings checked =
      check_step(checkpoint, options, runtime_for(checkpoint, resources, options.team));
  const Inventory& step = checkpoint.inventory();
  ValidationReport report = make_report(checked.findings, options);
  report.step = step.folder.path();
  report.path = step.found_at;
  report.part_count = checked.part_count;
  report.key_count = checked.key_count;
  report.has_data = !step.is_plan();
  return report;
}

}  // namespace shardkit
