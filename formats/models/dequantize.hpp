#pragma once

#include <optional>

#include "lib/base/json.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

/// The checkpoint with each block-scaled fp8 or MXFP4 weight as one plain tensor, without its
/// scales; nothing if it has no such weight. `config` is the model's.
[[nodiscard]] std::optional<StateDict> dequantize(const StateDict& source, const Json& config,
                                                  std::optional<DType> dtype);

/// Throws Error if a quantized weight was selected and its scales were not.
void require_scales_with_weights(const StateDict& selected, const StateDict& stored);

/// Throws Error if a weight is still quantized in the way that the config tells of.
void require_dequantized(const StateDict& model, const Json& config);

}  // namespace shardkit::models
