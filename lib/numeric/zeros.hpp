/// Telling zeros from other values without decoding them.
#pragma once

#include <string_view>

#include "lib/numeric/dtype.hpp"

namespace shardkit {

/// Whether every element of a floating dtype is 0.0 or -0.0. It stops soon after the first that is
/// not.
[[nodiscard]] bool are_all_zeros(DType dtype, std::string_view elements);

/// How many zero bytes `bytes` starts with, and how many it ends with.
[[nodiscard]] size_t count_leading_zero_bytes(std::string_view bytes);
[[nodiscard]] size_t count_trailing_zero_bytes(std::string_view bytes);

}  // namespace shardkit
