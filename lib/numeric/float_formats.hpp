/// The bits of the four castable types, for kernels that are written once for all of them.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "lib/numeric/dtype.hpp"

namespace shardkit {

// The conversions of the two 16-bit floats have no branches, so that loops over them become vector
// code.

/// Bit patterns. They are signed, since vector units compare signed integers more cheaply.
namespace float32_bits {
constexpr std::int32_t kMagnitudeMask = 0x7fffffff;
constexpr std::int32_t kInfinity = 0x7f800000;
constexpr std::int32_t kOneHalf = 0x3f000000;
constexpr std::int32_t kLeastNormalFloat16 = 0x38800000;  ///< 2^-14
constexpr std::int32_t kBeyondFloat16 = 0x47800000;       ///< 2^16
}  // namespace float32_bits

namespace float16_bits {
constexpr std::int32_t kSignMask = 0x8000;
constexpr std::int32_t kMagnitudeMask = 0x7fff;
constexpr std::int32_t kLeastNormal = 0x0400;
constexpr std::int32_t kInfinity = 0x7c00;
constexpr std::int32_t kQuietNaN = 0x7e00;
/// How many more bits of mantissa a float32 has.
constexpr int kMantissaShift = 23 - 10;
/// The difference between the two exponent biases, in the place of a float32's exponent.
constexpr std::uint32_t kRebias = (127 - 15) << 23;
}  // namespace float16_bits

/// `condition ? yes : no` by masks; the compiler will not vectorise a choice between float results.
inline std::uint32_t select_bits(bool condition, std::uint32_t yes, std::uint32_t no) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

inline float bfloat16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

/// The bfloat16 that is nearest to the bits of a float which is no NaN, ties to even.
inline std::uint32_t round_to_bfloat16(std::uint32_t bits) {
  // Adding just under half of the last kept place, and that place's own bit, rounds ties to even.
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

inline std::uint16_t float_to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  constexpr std::uint32_t kQuietNaN = 0x7fc00000;
  // Choosing before the rounding leaves the vectors only one result to pack to 16 bits.
  return static_cast<std::uint16_t>(round_to_bfloat16(std::isnan(value) ? kQuietNaN : bits));
}

inline float float16_to_float(std::uint16_t bits) {
  using namespace float16_bits;
  const std::uint32_t sign = (std::uint32_t{bits} & kSignMask) << 16;
  const std::int32_t magnitude = bits & kMagnitudeMask;
  const std::uint32_t normal = (static_cast<std::uint32_t>(magnitude) << kMantissaShift) + kRebias;
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::uint32_t finite = select_bits(magnitude < kLeastNormal, subnormal, normal);
  // A second rebias takes the highest exponent of a float16 to the highest of a float32.
  const std::uint32_t not_finite = normal + kRebias;
  return std::bit_cast<float>(select_bits(magnitude >= kInfinity, not_finite, finite) | sign);
}

/// Rounds to the nearest, ties to even.
inline std::uint16_t float_to_float16(float value) {
  using namespace float16_bits;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = (bits >> 16) & kSignMask;
  const std::uint32_t magnitude = bits & float32_bits::kMagnitudeMask;
  const auto signed_magnitude = static_cast<std::int32_t>(magnitude);
  // This rounds in the same way as round_to_bfloat16().
  const std::uint32_t normal =
      (magnitude - kRebias + 0xfff + ((magnitude >> kMantissaShift) & 1)) >> kMantissaShift;
  // Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds for us.
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - float32_bits::kOneHalf;
  const std::uint32_t finite =
      select_bits(signed_magnitude < float32_bits::kLeastNormalFloat16, subnormal, normal);
  const std::uint32_t not_finite =
      select_bits(signed_magnitude > float32_bits::kInfinity, kQuietNaN, kInfinity);
  return static_cast<std::uint16_t>(
      select_bits(signed_magnitude >= float32_bits::kBeyondFloat16, not_finite, finite) | sign);
}

template <class BitsType, BitsType kInfinityBits>
struct FloatFormat {
  using Bits = BitsType;
  static constexpr Bits kMagnitude = static_cast<Bits>(~Bits{0}) >> 1;
  static constexpr Bits kInfinity = kInfinityBits;
  static bool is_zero(Bits bits) { return (bits & kMagnitude) == 0; }
  static bool is_infinite(Bits bits) { return (bits & kMagnitude) == kInfinity; }
};

// value() is exact. from() rounds to the nearest, ties to even.

struct Float64 : FloatFormat<std::uint64_t, 0x7ff0000000000000> {
  static double value(Bits bits) { return std::bit_cast<double>(bits); }
  static Bits from(double value) { return std::bit_cast<Bits>(value); }
};

struct Float32 : FloatFormat<std::uint32_t, 0x7f800000> {
  static float value(Bits bits) { return std::bit_cast<float>(bits); }
  static Bits from(float value) { return std::bit_cast<Bits>(value); }
};

struct Float16 : FloatFormat<std::uint16_t, 0x7c00> {
  static float value(Bits bits) { return float16_to_float(bits); }
  static Bits from(float value) { return float_to_float16(value); }
};

struct BFloat16 : FloatFormat<std::uint16_t, 0x7f80> {
  static float value(Bits bits) { return bfloat16_to_float(bits); }
  static Bits from(float value) { return float_to_bfloat16(value); }
};

/// Calls `use` with the FloatFormat of a castable type.
template <class Use>
auto with_float_format(DType dtype, const Use& use) {
  switch (dtype) {
    case DType::float64: return use(Float64{});
    case DType::float32: return use(Float32{});
    case DType::float16: return use(Float16{});
    case DType::bfloat16: return use(BFloat16{});
    default: throw_cannot_run("{} cannot be cast", dtype_name(dtype));
  }
}

}  // namespace shardkit
