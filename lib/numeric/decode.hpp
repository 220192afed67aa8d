/// From stored elements to numbers.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/numeric/dtype.hpp"

namespace shardkit {

/// Elements that are decoded at a time, few enough for the numbers to stay in the cache.
constexpr int64_t kDecodeBlock = 2048;

/// Replaces `numbers` with DTypeTraits::components numbers an element. A quantized element gives
/// its stored integer, and a 64-bit integer may be rounded.
void decode_numbers(DType dtype, std::string_view elements, std::vector<double>& numbers);

/// Whether none of the numbers is NaN or infinite. It is far quicker than decoding them.
[[nodiscard]] bool are_all_finite(DType dtype, std::string_view elements);

/// One element of an integer type, exactly. An unsigned one is to be cast back to unsigned.
[[nodiscard]] int64_t decode_integer(DType dtype, const char* element);

/// One element as Python would print it, with the fewest digits that give it back.
[[nodiscard]] std::string format_element(DType dtype, const char* element);

/// Carries out PyTorch's lazy conjugate and negative flags on stored elements.
void apply_signs(DType dtype, std::span<char> elements, bool conjugate, bool negate);

}  // namespace shardkit
