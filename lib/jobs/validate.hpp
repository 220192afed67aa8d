#pragma once

#include "lib/base/runtime.hpp"
#include "lib/jobs/steps/step.hpp"
#include "lib/state_dict/findings.hpp"
#include "shardkit/validate.hpp"

namespace shardkit {

/// Collective. validate(), with the team and the system calls of `runtime`.
[[nodiscard]] ValidationReport run_validation(const StateDict& state_dict,
                                              const ValidateOptions& options,
                                              const Runtime& runtime);

struct StepFindings {
  Findings findings;
  int64_t part_count = 0;
  int64_t key_count = 0;
  /// Set if the parts that may hold the weights have no data at all.
  std::optional<Finding> no_weights;
};

/// Collective. Checks every part, against those of `reference` unless that is null. Throws Error if
/// nothing is wrong with what could be read, and that is too little for a verdict.
[[nodiscard]] StepFindings check_step(const Step& step, const Step* reference,
                                      const ValidateOptions& options, const Runtime& runtime);

}  // namespace shardkit
