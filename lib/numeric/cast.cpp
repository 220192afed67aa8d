#include "lib/numeric/cast.hpp"

#include <algorithm>
#include <type_traits>

#include "lib/numeric/half.hpp"
#include "lib/support/bytes.hpp"

namespace shardkit {
namespace {

template <class BitsType, BitsType kInfinityBits>
struct FloatFormat {
  using Bits = BitsType;
  static constexpr Bits kMagnitude = static_cast<Bits>(~Bits{0}) >> 1;
  static bool is_zero(Bits bits) { return (bits & kMagnitude) == 0; }
  static bool is_infinite(Bits bits) { return (bits & kMagnitude) == kInfinityBits; }
};

struct Float64 : FloatFormat<std::uint64_t, 0x7ff0000000000000> {
  static float widen(Bits bits) { return static_cast<float>(std::bit_cast<double>(bits)); }
  static Bits narrow(float value) { return std::bit_cast<Bits>(static_cast<double>(value)); }
};

struct Float32 : FloatFormat<std::uint32_t, 0x7f800000> {
  static float widen(Bits bits) { return std::bit_cast<float>(bits); }
  static Bits narrow(float value) { return std::bit_cast<Bits>(value); }
};

struct Float16 : FloatFormat<std::uint16_t, 0x7c00> {
  static float widen(Bits bits) { return float16_to_float(bits); }
  static Bits narrow(float value) { return float_to_float16(value); }
};

struct BFloat16 : FloatFormat<std::uint16_t, 0x7f80> {
  static float widen(Bits bits) { return bfloat16_to_float(bits); }
  static Bits narrow(float value) { return float_to_bfloat16(value); }
};

template <class From, class To>
CastLosses cast_between(std::string_view elements, char* __restrict out) {
  using In = typename From::Bits;
  using Out = typename To::Bits;
  // The inner loop counts in ints, since 64-bit counters would halve the elements in each vector.
  // Working in blocks keeps those ints from overflowing.
  constexpr size_t kBlock = 1 << 16;
  const char* __restrict in = elements.data();
  const size_t count = elements.size() / sizeof(In);
  CastLosses losses;
  for (size_t first = 0; first < count; first += kBlock) {
    const size_t last = std::min(count, first + kBlock);
    int overflows = 0;
    int underflows = 0;
    for (size_t i = first; i < last; ++i) {
      const auto before = load<In>(in + i * sizeof(In));
      const Out after = To::narrow(From::widen(before));
      store(out + i * sizeof(Out), after);
      overflows += int{To::is_infinite(after)} - int{From::is_infinite(before)};
      underflows += int{To::is_zero(after)} - int{From::is_zero(before)};
    }
    losses += {overflows, underflows};
  }
  return losses;
}

template <class Use>
CastLosses with_float_format(DType dtype, const Use& use) {
  switch (dtype) {
    case DType::float64: return use(Float64{});
    case DType::float32: return use(Float32{});
    case DType::float16: return use(Float16{});
    case DType::bfloat16: return use(BFloat16{});
    default: throw_cannot_run("{} cannot be cast", dtype_name(dtype));
  }
}

}  // namespace

bool is_castable(DType dtype) {
  return dtype == DType::float64 || dtype == DType::float32 || dtype == DType::float16 ||
         dtype == DType::bfloat16;
}

CastLosses cast_elements(DType from, std::string_view elements, DType to, char* out) {
  return with_float_format(from, [&](auto source) {
    return with_float_format(to, [&](auto target) {
      return cast_between<decltype(source), decltype(target)>(elements, out);
    });
  });
}

}  // namespace shardkit
