/// Which tensors are quantized, and which hold their scales. Libraries name these in many ways, but
/// all keep the scales in the module of the codes, or beneath their key.
#pragma once

#include <span>
#include <vector>

#include "lib/state_dict/entry.hpp"

namespace shardkit {

enum class InQuantization : std::uint8_t {
  none,
  codes,  ///< Small floats or packed integers, which mean nothing without their scales.
  scale,  ///< A scale, a zero point, a code book or the like.
};

/// What each entry is in a quantization, by its dtype, its name and the tensors beside it.
[[nodiscard]] std::vector<InQuantization> find_quantization(std::span<const Entry> entries);

}  // namespace shardkit
