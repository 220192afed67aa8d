/// Undoing the quantization of released models: fp8 with a scale for each tensor, row or block,
/// MXFP8 and MXFP4.
#pragma once

#include <optional>

#include "lib/base/json.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

/// Returns `source` with each quantized weight as one plain tensor and without its scales, or
/// nothing if no weight is quantized. `config` gives the block size, and the default for `dtype`.
[[nodiscard]] std::optional<StateDict> dequantize(const StateDict& source, const Json& config,
                                                  std::optional<DType> dtype);

/// Throws Error if a quantized weight was selected and its scales were not.
void require_scales_with_weights(const StateDict& selected, const StateDict& stored);

/// Throws Error if the config has a quantization_config, and a weight is still quantized.
void require_dequantized(const StateDict& mapped, const Json& config);

}  // namespace shardkit::models
