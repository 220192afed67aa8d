#pragma once

#include "lib/jobs/steps/parts.hpp"
#include "lib/state_dict/findings.hpp"
#include "shardkit/validate.hpp"

namespace shardkit {

/// Collective. What one part shows by itself at that level, with files named as in its own folder.
/// A part that could not be opened gets an `unread` warning. The result is whole only on the
/// leader.
[[nodiscard]] Findings check_part(const Part& part, const OpenPart& open, ValidationLevel level,
                                  const Runtime& runtime);

}  // namespace shardkit
