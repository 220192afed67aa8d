/// What the source holds besides the values of its keys, and the output will not: keyless values,
/// the wrappers of tensors, and the tie between a parameter and its name in an optimizer. Each
/// becomes a loss or a line of the plan.
#pragma once

#include "lib/write/write_plan.hpp"

namespace shardkit {

/// Stale names matter only in an output that has the optimizer's groups.
void warn_of_stale_names(PartPlan& part);

/// Makes a loss of each doubt about the portable form that the key flags have not settled.
void warn_of_optimizer_doubts(PartPlan& part);

/// Requires that the part's format has planned its bytes.
void account_for_left_values(PartPlan& part);

}  // namespace shardkit
