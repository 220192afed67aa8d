/// Holding the settings that a job saved to the config of its model.
#pragma once

#include "formats/models/scope.hpp"
#include "shardkit/error.hpp"

namespace shardkit::models {

/// Throws Error if a check of the framework fails. Returns the losses, warnings and notes that the
/// settings give.
[[nodiscard]] std::vector<Finding> judge_settings(const Mapping& mapping,
                                                  const Framework& framework,
                                                  const Dialect& dialect,
                                                  const ModelSettings& settings);

}  // namespace shardkit::models
