/// The fit of an adapter's file to its config: whether PEFT would load it as it is.
#pragma once

#include "formats/models/lora/adapter_config.hpp"

namespace shardkit::models {

/// A finding for the first way in which the keys and shapes of `adapter` do not fit. Throws Error
/// if a pattern of the config cannot be matched.
[[nodiscard]] std::optional<Finding> judge_adapter(const StateDict& adapter,
                                                   const AdapterConfig& config);

}  // namespace shardkit::models
