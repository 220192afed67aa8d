/// What the options do to the parts that a recipe only copies, or leaves out.
#pragma once

#include <vector>

#include "lib/write/write_plan.hpp"

namespace shardkit {

/// Tries the options on each such part. Returns a rewrite for each copy that they change, adds the
/// parts of which they leave nothing to WritePlan::emptied, and adds a loss for each part that they
/// cannot reach.
[[nodiscard]] std::vector<Rewrite> apply_options_to_other_parts(WritePlan& plan,
                                                                UnmatchedInAll& unmatched);

}  // namespace shardkit
