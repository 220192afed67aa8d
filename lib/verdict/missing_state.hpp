/// An optimizer makes a parameter's state at its first gradient. A new job makes state for every
/// parameter that requires a gradient, and its load fails if the step lacks some of that.
#pragma once

#include "lib/inventory/checkpoint.hpp"
#include "shardkit/validate.hpp"

namespace shardkit {

/// Gives the leader at most one `missing-state` for the part, which names the parameters that an
/// optimizer lists and has no state for. Nothing records which parameters are frozen, so it is a
/// note where they seem to be. `findings` has the part's own, and an error there ends the check.
void check_missing_state(const Part& part, const PartView& view, ValidationLevel level,
                         const Runtime& runtime, Findings& findings);

}  // namespace shardkit
