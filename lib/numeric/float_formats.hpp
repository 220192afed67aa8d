/// The four castable types, for kernels that are written once for all of them.
#pragma once

#include "lib/numeric/dtype.hpp"
#include "lib/numeric/half.hpp"

namespace shardkit {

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

/// Calls `use` with the format of a castable type.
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
