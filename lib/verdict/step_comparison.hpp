/// Comparing all that two paths hold. What is not shown to be equal is a difference, or stops the
/// job, so that a user may delete one side on the strength of "equal".
#pragma once

#include "lib/verdict/compared_step.hpp"

namespace shardkit {

/// Makes one pass over both sides: over their values if `options.values` is set, and else over
/// their layouts.
[[nodiscard]] DiffReport compare_steps(const ComparedStep& a, const ComparedStep& b,
                                       const CompareOptions& options, const Runtime& runtime);

}  // namespace shardkit
