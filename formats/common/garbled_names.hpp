/// Telling a name that damage has changed from one that a newer library may have added. Most
/// indexes have no checksum, so the only proof of damage is that a name is all but one of the known
/// ones.
#pragma once

#include <string_view>

namespace shardkit {

/// Whether `name` is `known` with exactly one byte replaced.
[[nodiscard]] bool differs_in_one_byte(std::string_view name, std::string_view known);

/// Whether `name` is `known` with exactly one bit flipped.
[[nodiscard]] bool differs_in_one_bit(std::string_view name, std::string_view known);

/// Whether the first number in a dtype's name is a count of bits that a number format may have.
[[nodiscard]] bool has_plausible_width(std::string_view dtype);

/// Whether the unknown dtype `name` is the `known` one with a flipped bit. A flip that only gives
/// another plausible number, as from "e5m2" to "e5m3", does not count,
/// since that is how new dtypes are named.
[[nodiscard]] bool is_garbled_dtype(std::string_view name, std::string_view known);

}  // namespace shardkit
