/// What a model keeps in float32 while its other weights have 16 bits. Its base shows that, and
/// formats/mappings/float32.json tells it by the config's model_type.
#pragma once

#include <optional>
#include <span>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

/// Implements Models::mark_float32(), which states the contract.
[[nodiscard]] std::optional<StateDict> mark_float32(const StateDict& weights,
                                                    std::span<const DataFile> configs, DType dtype);

}  // namespace shardkit::models
