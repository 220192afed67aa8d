#include "lib/numeric/low_rank.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "lib/base/bytes.hpp"
#include "lib/base/vectors.hpp"
#include "lib/numeric/float_formats.hpp"

namespace shardkit {
namespace {

/// The products of a strip stay in the first-level cache until they are rounded.
constexpr int64_t kStripRows = 4;
constexpr int64_t kStripColumns = 512;

/// Keeps two vectors of sums for each row in registers, so that each number that is loaded serves
/// several products. Compilers do not find this blocking in plain loops. Rows past `rows` repeat
/// the last one.
template <class Number, size_t kVectorBytes>
void multiply_strip(const LowRankBlock<Number>* strip, Number* __restrict products) {
  using Vector [[gnu::vector_size(kVectorBytes)]] = Number;
  struct Pair {
    Vector low, high;
  };
  constexpr int64_t kHalf = kVectorBytes / sizeof(Number);
  static_assert(2 * kHalf <= kLowRankPadding);
  const int64_t rank = strip->rank;
  const Number scale = strip->scale;
  std::array<const Number*, kStripRows> left{};
  for (int64_t row = 0; row < kStripRows; ++row) {
    left[row] = strip->left + std::min(row, strip->rows - 1) * rank;
  }
  for (int64_t column = 0; column < strip->columns; column += 2 * kHalf) {
    std::array<Pair, kStripRows> sums;
#pragma GCC unroll 4
    for (Pair& sum : sums) sum.low = sum.high = Vector{};
    for (int64_t k = 0; k < rank; ++k) {
      const Number* right = strip->right + k * strip->right_stride + column;
      Vector low;
      Vector high;
      std::memcpy(&low, right, kVectorBytes);
      std::memcpy(&high, right + kHalf, kVectorBytes);
#pragma GCC unroll 4
      for (int64_t row = 0; row < kStripRows; ++row) {
        sums[row].low += left[row][k] * low;
        sums[row].high += left[row][k] * high;
      }
    }
#pragma GCC unroll 4
    for (int64_t row = 0; row < kStripRows; ++row) {
      const Vector low = sums[row].low * scale;
      const Vector high = sums[row].high * scale;
      std::memcpy(products + row * kStripColumns + column, &low, kVectorBytes);
      std::memcpy(products + row * kStripColumns + column + kHalf, &high, kVectorBytes);
    }
  }
}

template <class Number, class Format>
void add_strip_weights(const LowRankBlock<Number>* strip, Number* __restrict sums) {
  using Bits = typename Format::Bits;
  const int64_t columns = strip->columns;
  for (int64_t row = 0; row < strip->rows; ++row, sums += kStripColumns) {
    const char* __restrict weights = strip->weights + row * strip->stride * sizeof(Bits);
    for (int64_t i = 0; i < columns; ++i) {
      sums[i] += static_cast<Number>(Format::value(load<Bits>(weights + i * sizeof(Bits))));
    }
    if (strip->row_factors != nullptr) {
      const Number factor = strip->row_factors[row];
      for (int64_t i = 0; i < columns; ++i) sums[i] *= factor;
    }
    if (const Number* __restrict factors = strip->column_factors) {
      for (int64_t i = 0; i < columns; ++i) sums[i] *= factors[i];
    }
  }
}

/// Returns whether a sum has overflowed.
template <class Number, class Format>
bool round_strip(const LowRankBlock<Number>* strip, const Number* __restrict sums) {
  using Bits = typename Format::Bits;
  const int64_t columns = strip->columns;
  int overflows = 0;
  for (int64_t row = 0; row < strip->rows; ++row, sums += kStripColumns) {
    char* __restrict out = strip->out + row * strip->stride * sizeof(Bits);
    for (int64_t i = 0; i < columns; ++i) {
      const Bits rounded = Format::from(sums[i]);
      store(out + i * sizeof(Bits), rounded);
      // bfloat16 has the range of float32.
      if constexpr (std::is_same_v<Format, Float16>) {
        overflows += int{Format::is_infinite(rounded)} - int{std::isinf(sums[i])};
      }
    }
  }
  return overflows > 0;
}

template <class Number>
void multiply_in_widest_vectors(const LowRankBlock<Number>& strip, Number* products) {
#ifdef __x86_64__
  if (vector_unit() == VectorUnit::avx512) {
    run_on_avx512<multiply_strip<Number, 64>>(&strip, products);
    return;
  }
  if (vector_unit() == VectorUnit::avx2) {
    run_on_avx2<multiply_strip<Number, 32>>(&strip, products);
    return;
  }
#endif
  multiply_strip<Number, 16>(&strip, products);
}

template <class Number>
bool add_in_strips(const LowRankBlock<Number>& block) {
  const int64_t weight_bytes = element_bytes(block.weights_dtype);
  const int64_t out_bytes = element_bytes(block.out_dtype);
  alignas(64) std::array<Number, kStripRows * kStripColumns> sums;
  bool has_overflowed = false;
  LowRankBlock<Number> strip = block;
  // The rows are the inner loop, so that they all use one part of `right` while it is in the cache.
  for (int64_t column = 0; column < block.columns; column += kStripColumns) {
    strip.columns = std::min(kStripColumns, block.columns - column);
    strip.right = block.right + column;
    if (block.column_factors != nullptr) strip.column_factors = block.column_factors + column;
    for (int64_t row = 0; row < block.rows; row += kStripRows) {
      strip.rows = std::min(kStripRows, block.rows - row);
      strip.left = block.left + row * block.rank;
      if (block.row_factors != nullptr) strip.row_factors = block.row_factors + row;
      strip.weights = block.weights + (row * block.stride + column) * weight_bytes;
      strip.out = block.out + (row * block.stride + column) * out_bytes;
      multiply_in_widest_vectors(strip, sums.data());
      with_float_format(block.weights_dtype, [&](auto format) {
        run_kernel<add_strip_weights<Number, decltype(format)>>(&strip, sums.data());
      });
      has_overflowed |= with_float_format(block.out_dtype, [&](auto format) {
        return run_kernel<round_strip<Number, decltype(format)>>(&strip, sums.data());
      });
    }
  }
  return has_overflowed;
}

}  // namespace

bool add_low_rank(const LowRankBlock<float>& block) { return add_in_strips(block); }
bool add_low_rank(const LowRankBlock<double>& block) { return add_in_strips(block); }

}  // namespace shardkit
