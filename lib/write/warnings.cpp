#include "lib/write/warnings.hpp"

#include <algorithm>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/transform/unflatten.hpp"

namespace shardkit {
namespace {

/// Warns of the state that no resharding fits to another job.
void warn_of_resume_blockers(const StateDict& state_dict, Findings& warnings) {
  warnings.warn_of_keys(
      Code::per_rank_state,
      "state that belongs to one rank is kept as it is, and a job with other ranks must skip it on "
      "load",
      keys_where(state_dict,
                 [](const Entry& entry) { return entry.role == EntryRole::per_rank_state; }));
  for (const IndexFinding& found : state_dict.findings()) {
    if (has_code(found.finding, Code::megatron_optimizer)) warnings.add(as_warning(found.finding));
  }
  for (const ResumeBlocker& blocker : frameworks().resume_blockers) {
    const std::vector<std::string> keys = keys_where(
        state_dict, [&](const Entry& entry) { return glob_matches(blocker.glob, entry.key); });
    if (keys.empty()) continue;
    Finding warning = blocker.warning;
    warning.message += ": " + summarize_keys(keys);
    warnings.add(std::move(warning));
  }
}

void warn_of_flat_parameters(const StateDict& state_dict, Findings& warnings) {
  const std::vector<std::string> flat = keys_where(state_dict, is_flat);
  if (flat.empty()) return;
  warnings.add(make_finding(
      Code::flat_params,
      {.message = fmt::format("these stay flat, without their parameters' names and shapes: {}; {}",
                              summarize_keys(flat), kFlatParamsHint)}));
}

}  // namespace

void warn_before_writing(PartPlan& part) {
  const StateDict& state_dict = part.state_dict();
  for (const IndexFinding& found : state_dict.findings()) {
    if (tells_of_missing_values(found.finding)) part.warnings.add(found.finding);
  }
  // A format that is written as it was saved judges flat parameters and per-rank state itself.
  if (part.sharding() == Sharding::as_saved) return;
  if (!part.view.edits.is_repadded) warn_of_flat_parameters(state_dict, part.warnings);
  if (names_a_layout(part.options.layout)) warn_of_resume_blockers(state_dict, part.warnings);
}

}  // namespace shardkit
