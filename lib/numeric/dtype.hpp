#pragma once

#include <optional>
#include <string_view>

#include "lib/base/errors.hpp"
#include "shardkit/types.hpp"

namespace shardkit {

enum class NumberKind : std::uint8_t { real, complex, signed_integer, unsigned_integer };

struct DTypeTraits {
  DType dtype;
  std::string_view name;
  int bytes;
  NumberKind kind;
  /// The type of each of the element's numbers: itself, or half of a complex one.
  DType component;
  /// Numbers in an element: two in a complex one and in a packed pair of float4.
  int components = 1;
};

[[nodiscard]] const DTypeTraits& traits_of(DType dtype);

[[nodiscard]] bool is_quantized(DType dtype);

}  // namespace shardkit
