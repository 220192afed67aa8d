/// The fit of weights to their config: whether from_pretrained would load them as they are.
#pragma once

#include "lib/base/json.hpp"
#include "lib/base/runtime.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

/// What to do about files that a job saved without gathering.
constexpr std::string_view kExportTheShards =
    "export the step's sharded state, such as its global_step folder, with `shardkit convert --to "
    "hf`";

/// A message for each way in which the keys and shapes of `weights` are proven not to fit, which
/// says what is most likely wrong. It reads no values.
[[nodiscard]] std::vector<std::string> find_misfits(const StateDict& weights, const Json& config);

/// The same as findings, with what is not proven as well. One is an error only if the model is of
/// transformers' own, and would not load or would have random values.
[[nodiscard]] std::vector<Finding> judge_fit(const StateDict& weights, const Json& config);

/// A warning for each tensor that the config ties to another, and that has other values.
[[nodiscard]] std::vector<Finding> judge_ties(const StateDict& weights, const Json& config,
                                              const Runtime& runtime);

/// An error if some matrices are the empty tensors that ZeRO-3 and FSDP leave in a module.
[[nodiscard]] std::optional<Finding> find_placeholders(const StateDict& weights);

}  // namespace shardkit::models
