#pragma once

#include "lib/model/checkpoint.hpp"
#include "shardkit/validate.hpp"

namespace shardkit {

/// Collective. validate(), for a team.
[[nodiscard]] ValidationReport run_validation(const Checkpoint& checkpoint,
                                              const ValidateOptions& options,
                                              const Runtime& runtime);

}  // namespace shardkit
