/// The two 16-bit floats. Free of branches, so that loops over them become vector code.
#pragma once

#include <bit>
#include <cstdint>

namespace shardkit {

/// `condition ? yes : no` by masks; the compiler will not vectorise a choice between float results.
inline std::uint32_t select_bits(bool condition, std::uint32_t yes, std::uint32_t no) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

inline float bfloat16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

/// Rounds to the nearest, ties to even.
inline std::uint16_t float_to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = static_cast<std::int32_t>(bits & 0x7fffffff) > 0x7f800000;
  const std::uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return static_cast<std::uint16_t>(select_bits(is_nan, 0x7fc0, rounded));
}

inline float float16_to_float(std::uint16_t bits) {
  constexpr std::uint32_t kRebias = (127 - 15) << 23;
  const std::int32_t magnitude = bits & 0x7fff;
  const std::uint32_t normal = (static_cast<std::uint32_t>(magnitude) << 13) + kRebias;
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::uint32_t finite = select_bits(magnitude < 0x400, subnormal, normal);
  return std::bit_cast<float>(select_bits(magnitude >= 0x7c00, normal + kRebias, finite) |
                              ((std::uint32_t{bits} & 0x8000) << 16));
}

/// Rounds to the nearest, ties to even.
inline std::uint16_t float_to_float16(float value) {
  constexpr std::uint32_t kRebias = (127 - 15) << 23;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffff;
  const auto order = static_cast<std::int32_t>(magnitude);
  const std::uint32_t normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds for us.
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000;
  const std::uint32_t finite = select_bits(order < 0x38800000, subnormal, normal);
  const std::uint32_t beyond = select_bits(order > 0x7f800000, 0x7e00, 0x7c00);
  return static_cast<std::uint16_t>(select_bits(order >= 0x47800000, beyond, finite) |
                                    ((bits >> 16) & 0x8000));
}

}  // namespace shardkit
