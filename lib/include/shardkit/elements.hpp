/// Making numbers and text of the elements that a read gives.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/types.hpp"

namespace shardkit {

/// The reverse of dtype_name().
[[nodiscard]] std::optional<DType> find_dtype(std::string_view name);

/// Whether it can hold fractions, and so perhaps NaN.
[[nodiscard]] bool is_floating(DType dtype);

/// Replaces `numbers` with those of `elements`: one each, or two for a complex element or a pair of
/// float4. A quantized element gives its stored integer, and a 64-bit integer may be rounded.
void decode_elements(DType dtype, std::span<const std::byte> elements,
                     std::vector<double>& numbers);

/// One element as Python would print it, with the fewest digits that give it back.
[[nodiscard]] std::string element_text(DType dtype, std::span<const std::byte> element);

}  // namespace shardkit
