#pragma once

#include "lib/base/runtime.hpp"
#include "lib/state_dict/findings.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Adds what would keep `state_dict` from loading into the job that saved `reference`. `findings`
/// has those of the checkpoint's index. Throws Error if the reference cannot be read.
void check_against(const StateDict& state_dict, const StateDict& reference, bool allow_partial,
                   const Runtime& runtime, Findings& findings);

}  // namespace shardkit
