#include "lib/write/losses.hpp"

#include <algorithm>
#include <utility>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/verdict/checks.hpp"

namespace shardkit {

bool allows(const WriteOptions& options, std::string_view code) {
  return std::ranges::count(options.allow, code) > 0;
}

void check_allowed_codes(std::span<const std::string> allowed) {
  std::vector<std::string_view> losses;
  for (const FindingCode& code : finding_codes()) {
    if (code.is_loss) losses.push_back(code.name);
  }
  for (const std::string& name : allowed) {
    if (std::ranges::count(losses, name) > 0) continue;
    const std::string hint = did_you_mean(name, losses);
    throw_cannot_run("{} is no loss that can be allowed{}", quote(name),
                     hint.empty() ? "; those are " + join(losses, ", ") : hint);
  }
}

std::vector<Finding> take_accepted_warnings(WritePlan& plan) {
  Findings all = std::exchange(plan.warnings, {});
  for (PartPlan& part : plan.parts) {
    Findings warnings = std::exchange(part.warnings, {});
    warnings.edit(
        [&](Finding& warning) { place_in_step(plan.step(), *part.rewrite.part, warning); });
    all.add(warnings);
  }
  std::vector<Finding> refused;
  for (const Finding& finding : all.listed()) {
    if (!code_of(finding).is_loss || allows(plan.recipe.options, finding.code)) continue;
    refused.push_back(finding);
    refused.back().severity = Severity::error;
  }
  // Only the leader can remove the output, and its failure ends the other members.
  if (!refused.empty() && plan.runtime.team->leads()) throw LossError(std::move(refused));
  return all.listed();
}

}  // namespace shardkit
