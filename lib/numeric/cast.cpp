#include "lib/numeric/cast.hpp"

#include <algorithm>
#include <cmath>

#include "lib/base/bytes.hpp"
#include "lib/base/vectors.hpp"
#include "lib/numeric/float_formats.hpp"

namespace shardkit {
namespace {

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
      const Out after = To::from(static_cast<float>(From::value(before)));
      store(out + i * sizeof(Out), after);
      overflows += int{To::is_infinite(after)} - int{From::is_infinite(before)};
      underflows += int{To::is_zero(after)} - int{From::is_zero(before)};
    }
    losses += {overflows, underflows};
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
      return run_kernel<cast_between<decltype(source), decltype(target)>>(elements, out);
    });
  });
}

}  // namespace shardkit
