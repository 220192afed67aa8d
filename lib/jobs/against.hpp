#pragma once

#include "lib/findings/findings.hpp"
#include "lib/model/checkpoint.hpp"
#include "lib/support/runtime.hpp"

namespace shardkit {

/// Adds what would keep `checkpoint` from loading into the job that saved `reference`. `findings`
/// has those of the checkpoint's index. Throws Error if the reference cannot be read.
void check_against(const Checkpoint& checkpoint, const Checkpoint& reference, bool allow_partial,
                   const Runtime& runtime, Findings& findings);

}  // namespace shardkit
