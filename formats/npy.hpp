#pragma once

#include <string>

#include "lib/model/checkpoint.hpp"
#include "lib/support/runtime.hpp"

namespace shardkit {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// Whether NumPy lacks the dtype, so that write_npy() widens its numbers to float32, exactly.
[[nodiscard]] bool npy_widens(DType dtype);

/// Writes `box` of a tensor as a NumPy array of `shape`, whole or not at all.
void write_npy(const Checkpoint& checkpoint, const Entry& entry, const Box& box, Shape shape,
               const std::string& path, const Runtime& runtime);

}  // namespace shardkit
