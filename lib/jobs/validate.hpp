#pragma once

#include "lib/model/checkpoint.hpp"
#include "lib/support/runtime.hpp"
#include "shardkit/validate.hpp"

namespace shardkit {

/// Collective. validate(), with the team and the system calls of `runtime`.
[[nodiscard]] ValidationReport run_validation(const Checkpoint& checkpoint,
                                              const ValidateOptions& options,
                                              const Runtime& runtime);

}  // namespace shardkit
