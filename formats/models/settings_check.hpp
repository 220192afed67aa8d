/// Holding the settings of a job to the config of its model, in both directions.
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

// NOLINTNEXTLINE(bugprone-exception-escape): making a null Json throws nothing.
struct JobSettings {
  Json args;                      ///< Null unless the mapping accounts for all settings.
  std::vector<Finding> findings;  ///< What the config says and no `args` can.
};

/// The settings with which a job builds the model of `config`: the checks, run backwards.
[[nodiscard]] JobSettings settings_for_job(const Mapping& mapping, const Framework& framework,
                                           const Dialect& dialect, const Json& config);

}  // namespace shardkit::models
