/// The one gate that a write's losses pass. A transform, a planner or a format's writer only adds a
/// finding whose code is a loss; whether that refuses the write is decided here.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "lib/write/write_plan.hpp"

namespace shardkit {

/// Throws Error if one of the codes is no loss.
void check_allowed_codes(std::span<const std::string> allowed);

/// Takes the findings that the plan and its parts have gained since the last call. Throws
/// LossError, on the leader, with all the losses among them that the options do not allow.
[[nodiscard]] std::vector<Finding> take_accepted_warnings(WritePlan& plan);

}  // namespace shardkit
