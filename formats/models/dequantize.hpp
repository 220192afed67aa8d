#pragma once

#include <optional>

#include "lib/model/checkpoint.hpp"
#include "lib/support/json.hpp"

namespace shardkit::models {

/// The checkpoint with each block-scaled fp8 or MXFP4 weight as one plain tensor, without its
/// scales; nothing if it has no such weight. `config` is the model's.
[[nodiscard]] std::optional<Checkpoint> dequantize(const Checkpoint& source, const Json& config,
                                                   std::optional<DType> dtype);

}  // namespace shardkit::models
