/// Between stored elements and the numbers that they stand for.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/numeric/dtype.hpp"

namespace shardkit {

/// How many elements are decoded at a time: few enough for the numbers to stay in the cache.
constexpr int64_t kDecodeBlock = 2048;

/// Replaces `numbers` with DTypeTraits::components numbers an element. A quantized element gives
/// its stored integer, and a 64-bit integer may be rounded.
void decode_numbers(DType dtype, std::string_view elements, std::vector<double>& numbers);

/// Whether none of the numbers is NaN or infinite. This is far quicker than decoding them.
[[nodiscard]] bool are_all_finite(DType dtype, std::string_view elements);

/// Decodes one element of an integer type exactly. Cast the result back if the type is unsigned.
[[nodiscard]] int64_t decode_integer(DType dtype, const char* element);

/// One element as Python would print it, with the fewest digits that give it back.
[[nodiscard]] std::string format_element(DType dtype, const char* element);

/// Carries out PyTorch's lazy conjugate and negative flags on stored elements.
void apply_signs(DType dtype, std::span<char> elements, bool conjugate, bool negate);

/// Returns `value` if it is a whole number that fits 64 bits, even one that is written as 1e4.
[[nodiscard]] std::optional<int64_t> as_whole_number(const nlohmann::ordered_json& value);

/// The bytes of one element with the value. Throws a Fault, which says what is wanted, if the type
/// cannot hold it.
[[nodiscard]] std::string encode_element(DType dtype, const nlohmann::ordered_json& value);

}  // namespace shardkit
