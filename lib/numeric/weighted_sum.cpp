#include "lib/numeric/weighted_sum.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "lib/base/bytes.hpp"
#include "lib/base/vectors.hpp"
#include "lib/numeric/float_formats.hpp"

namespace shardkit {
namespace {

template <class Format, size_t kTerms>
void add_weighted(const WeightedSum::Term* first_term, bool is_first, size_t count,
                  char* __restrict sums) {
  using Bits = typename Format::Bits;
  std::array<WeightedSum::Term, kTerms> terms;
  std::copy_n(first_term, kTerms, terms.begin());
  const auto product = [&](size_t term, size_t i) {
    return terms[term].weight * Format::value(load<Bits>(terms[term].numbers + i * sizeof(Bits)));
  };
  const auto finish = [&](size_t i, double sum) {
    for (size_t term = 1; term < kTerms; ++term) sum += product(term, i);
    store(sums + i * sizeof(double), sum);
  };
  if (is_first) {
    for (size_t i = 0; i < count; ++i) finish(i, product(0, i));
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    finish(i, load<double>(sums + i * sizeof(double)) + product(0, i));
  }
}

/// Cuts the bits that a float32 lacks off the mantissa, and sets the last one left if any was set.
/// This is rounding to odd. Below 2^-126 a float32 has fewer bits, which only bfloat16 can tell.
float cut_to_float32(double number) {
  constexpr std::uint64_t kCutBits = (std::uint64_t{1} << (52 - 23)) - 1;
  const auto bits = std::bit_cast<std::uint64_t>(number);
  const std::uint64_t carried = (bits & kCutBits) + kCutBits;
  return static_cast<float>(std::bit_cast<double>((bits | carried) & ~kCutBits));
}

template <class Format, bool kCutsFirst>
void round_sums(const char* __restrict sums, size_t count, char* __restrict out) {
  using Bits = typename Format::Bits;
  for (size_t i = 0; i < count; ++i) {
    const auto sum = load<double>(sums + i * sizeof(double));
    store<Bits>(out + i * sizeof(Bits), Format::from(kCutsFirst ? cut_to_float32(sum) : sum));
  }
}

}  // namespace

void WeightedSum::add(DType dtype, std::span<const Term> terms) {
  const bool is_first = std::exchange(is_empty_, false);
  with_float_format(dtype, [&]<class Format>(Format /*format*/) {
    const auto add_terms = [&]<size_t kTerms>() {
      run_kernel<add_weighted<Format, kTerms>>(terms.data(), is_first,
                                               room_.size() / sizeof(double), room_.data());
    };
    switch (terms.size()) {
      case 1: return add_terms.template operator()<1>();
      case 2: return add_terms.template operator()<2>();
      case 3: return add_terms.template operator()<3>();
      default: return add_terms.template operator()<kMostTerms>();
    }
  });
}

void WeightedSum::round_to(DType dtype, Rounding rounding, char* out) const {
  const size_t count = room_.size() / sizeof(double);
  with_float_format(dtype, [&](auto format) {
    // The 16-bit types are made from float32, which would be a second rounding.
    if (rounding == Rounding::for_later_cast || element_bytes(dtype) == 2) {
      run_kernel<round_sums<decltype(format), true>>(room_.data(), count, out);
    } else {
      run_kernel<round_sums<decltype(format), false>>(room_.data(), count, out);
    }
  });
}

bool WeightedSum::has_overflowed(DType dtype, const char* rounded) const {
  bool found = false;
  with_float_format(dtype, [&](auto format) {
    using Format = decltype(format);
    using Bits = typename Format::Bits;
    for (size_t i = 0; !found && i < room_.size() / sizeof(double); ++i) {
      found = std::isinf(Format::value(load<Bits>(rounded + i * sizeof(Bits)))) &&
              std::isfinite(load<double>(room_.data() + i * sizeof(double)));
    }
  });
  return found;
}

}  // namespace shardkit
