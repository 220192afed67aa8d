#include "lib/numeric/cast.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "lib/base/bytes.hpp"
#include "lib/base/vectors.hpp"
#include "lib/numeric/float16_instructions.hpp"
#include "lib/numeric/float_formats.hpp"

namespace shardkit {
namespace {

/// How many elements are cast at a time: few enough to stay in the first cache.
constexpr size_t kCastBlock = 2048;

template <class From, class To>
void convert_plainly(const char* __restrict in, size_t count, char* __restrict out) {
  using In = typename From::Bits;
  using Out = typename To::Bits;
  for (size_t i = 0; i < count; ++i) {
    const auto value = static_cast<float>(From::value(load<In>(in + i * sizeof(In))));
    store<Out>(out + i * sizeof(Out), To::from(value));
  }
}

template <class From, class To>
void convert_block(const char* in, size_t count, char* out) {
  using Pair = std::pair<From, To>;
  size_t done = 0;
  if constexpr (std::is_same_v<Pair, std::pair<Float32, Float16>>) {
    done = narrow_float32_to_float16(in, count, out);
  } else if constexpr (std::is_same_v<Pair, std::pair<BFloat16, Float16>>) {
    done = narrow_bfloat16_to_float16(in, count, out);
  } else if constexpr (std::is_same_v<Pair, std::pair<Float16, Float32>>) {
    done = widen_float16_to_float32(in, count, out);
  } else if constexpr (std::is_same_v<Pair, std::pair<Float16, BFloat16>>) {
    std::array<char, kCastBlock * sizeof(float)> widened;
    done = widen_float16_to_float32(in, count, widened.data());
    convert_block<Float32, To>(widened.data(), done, out);
  }
  run_kernel<convert_plainly<From, To>>(in + done * sizeof(typename From::Bits), count - done,
                                        out + done * sizeof(typename To::Bits));
}

/// Whether any element is zero, infinite or a NaN. This is quicker than counting them.
template <class Format>
bool has_extreme_values(const char* elements, size_t count) {
  using Bits = typename Format::Bits;
  Bits largest = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) {
    // Doubling drops the sign, and the subtraction takes a zero round to the largest number.
    const auto bits = static_cast<Bits>(2 * load<Bits>(elements + i * sizeof(Bits)) - 1);
    largest = greater(largest, bits);
  }
  return largest >= static_cast<Bits>(2 * Format::kInfinity - 1);
}

struct ExtremeCounts {
  int64_t infinities = 0;
  int64_t zeros = 0;
};

template <class Format>
ExtremeCounts count_extreme_values(const char* elements, size_t count) {
  using Bits = typename Format::Bits;
  // Counters that were wider than the elements would leave fewer elements in each vector.
  Bits infinities = 0;
  Bits zeros = 0;
  for (size_t i = 0; i < count; ++i) {
    const auto bits = load<Bits>(elements + i * sizeof(Bits));
    infinities += Format::is_infinite(bits) ? 1 : 0;
    zeros += Format::is_zero(bits) ? 1 : 0;
  }
  return {static_cast<int64_t>(infinities), static_cast<int64_t>(zeros)};
}

template <class From, class To>
CastLosses cast_between(std::string_view elements, char* out) {
  constexpr size_t kInBytes = sizeof(typename From::Bits);
  constexpr size_t kOutBytes = sizeof(typename To::Bits);
  const size_t total = elements.size() / kInBytes;
  CastLosses losses;
  for (size_t first = 0; first < total; first += kCastBlock) {
    const size_t count = std::min(kCastBlock, total - first);
    const char* from = elements.data() + first * kInBytes;
    char* to = out + first * kOutBytes;
    convert_block<From, To>(from, count, to);
    if (kOutBytes > kInBytes || !run_kernel<has_extreme_values<To>>(to, count)) continue;
    const ExtremeCounts before = run_kernel<count_extreme_values<From>>(from, count);
    const ExtremeCounts after = run_kernel<count_extreme_values<To>>(to, count);
    losses += {after.infinities - before.infinities, after.zeros - before.zeros};
  }
  return losses;
}

template <class From, class To>
bool have_bits_of_cast(std::string_view elements, const char* cast) {
  using In = typename From::Bits;
  using Out = typename To::Bits;
  const char* in = elements.data();
  std::common_type_t<Out, uint32_t> differences = 0;
  for (size_t i = 0; i < elements.size() / sizeof(In); ++i) {
    const auto value = static_cast<float>(From::value(load<In>(in + i * sizeof(In))));
    differences |= 0U - uint32_t{std::isnan(value)};
    // This spares the vectors a packing to 16 bits, and a choice for NaN.
    if constexpr (std::is_same_v<To, BFloat16>) {
      differences |=
          round_to_bfloat16(std::bit_cast<uint32_t>(value)) ^ load<Out>(cast + i * sizeof(Out));
    } else {
      differences |= To::from(value) ^ load<Out>(cast + i * sizeof(Out));
    }
  }
  return differences == 0;
}

}  // namespace

bool is_castable(DType dtype) {
  return dtype == DType::float64 || dtype == DType::float32 || dtype == DType::float16 ||
         dtype == DType::bfloat16;
}

bool casts_to(DType from, std::string_view elements, DType to, const char* cast) {
  return with_float_format(from, [&](auto source) {
    return with_float_format(to, [&](auto target) {
      return run_kernel<have_bits_of_cast<decltype(source), decltype(target)>>(elements, cast);
    });
  });
}

CastLosses cast_elements(DType from, std::string_view elements, DType to, char* out) {
  return with_float_format(from, [&](auto source) {
    return with_float_format(to, [&](auto target) {
      return cast_between<decltype(source), decltype(target)>(elements, out);
    });
  });
}

}  // namespace shardkit
