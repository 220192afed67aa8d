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

/// The products of a tile stay in the first-level cache until they are rounded.
constexpr int64_t kTileRows = 4;
constexpr int64_t kTileColumns = 256;

template <class Number>
using ProductTile = std::array<std::array<Number, kTileColumns>, kTileRows>;

/// Keeps several vectors of sums for each row in registers, so that each number that is loaded
/// serves several products. Compilers do not find this blocking in plain loops. Rows past the
/// block's end repeat the last one.
template <size_t kVectorBytes, class Number>
void multiply_tile(const LowRankBlock<Number>& block, int64_t first_row, int64_t first_column,
                   ProductTile<Number>& products) {
  using Vector [[gnu::vector_size(kVectorBytes)]] = Number;
  // A template's argument would lose the attribute of a bare vector.
  struct Register {
    Vector numbers;
  };
  constexpr int64_t kWidth = kVectorBytes / sizeof(Number);
  // The sums take half of the unit's registers.
  constexpr int64_t kVectors = kVectorBytes == 64 ? 4 : 2;
  static_assert(kVectors * kWidth <= kLowRankPadding);
  const int64_t columns = std::min(kTileColumns, block.columns - first_column);
  std::array<const Number*, kTileRows> left{};
  for (int64_t row = 0; row < kTileRows; ++row) {
    left[row] = block.left + std::min(first_row + row, block.rows - 1) * block.rank;
  }
  for (int64_t column = 0; column < columns; column += kVectors * kWidth) {
    std::array<Register, kTileRows * kVectors> sums;
#pragma GCC unroll 16
    for (Register& sum : sums) sum.numbers = Vector{};
    const Number* right = block.right + first_column + column;
    for (int64_t k = 0; k < block.rank; ++k, right += block.right_stride) {
#pragma GCC unroll 16
      for (int64_t i = 0; i < kTileRows * kVectors; ++i) {
        Vector numbers;
        std::memcpy(&numbers, right + i % kVectors * kWidth, kVectorBytes);
        sums[i].numbers += left[i / kVectors][k] * numbers;
      }
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kTileRows * kVectors; ++i) {
      const Vector scaled = sums[i].numbers * block.scale;
      std::memcpy(&products[i / kVectors][column + i % kVectors * kWidth], &scaled, kVectorBytes);
    }
  }
}

/// Returns how many sums have overflowed.
template <class Format, class Number, class Factor>
int add_and_round(const Number* __restrict products, int64_t count, const Factor& factor,
                  char* __restrict weights) {
  using Bits = typename Format::Bits;
  int overflows = 0;
  for (int64_t i = 0; i < count; ++i) {
    char* const weight = weights + i * sizeof(Bits);
    const Number sum = (Format::value(load<Bits>(weight)) + products[i]) * factor(i);
    store(weight, Format::from(sum));
    // The other formats have the range of the sum.
    if constexpr (std::is_same_v<Format, Float16>) {
      constexpr float kRoundsToInfinity = 65520;
      overflows += int{std::abs(sum) >= kRoundsToInfinity} - int{std::isinf(sum)};
    }
  }
  return overflows;
}

template <class Format, class Number>
int update_row_of_tile(const LowRankBlock<Number>& block, int64_t row, int64_t column,
                       const Number* products) {
  char* const weights =
      block.weights + (row * block.stride + column) * sizeof(typename Format::Bits);
  const int64_t count = std::min(kTileColumns, block.columns - column);
  const Number of_row = block.row_factors != nullptr ? block.row_factors[row] : 1;
  if (block.column_factors != nullptr) {
    const auto factor = [&](int64_t i) { return of_row * block.column_factors[column + i]; };
    return add_and_round<Format>(products, count, factor, weights);
  }
  return add_and_round<Format>(
      products, count, [&](int64_t /*i*/) { return of_row; }, weights);
}

template <class Format, size_t kVectorBytes, class Number>
bool update_in_tiles(LowRankBlock<Number> block) {
  alignas(64) ProductTile<Number> products;
  bool has_overflowed = false;
  // The rows are the inner loop, so that they all use one part of `right` while it is in the cache.
  for (int64_t column = 0; column < block.columns; column += kTileColumns) {
    for (int64_t row = 0; row < block.rows; row += kTileRows) {
      multiply_tile<kVectorBytes>(block, row, column, products);
      for (int64_t i = 0; i < std::min(kTileRows, block.rows - row); ++i) {
        has_overflowed |=
            update_row_of_tile<Format>(block, row + i, column, products[i].data()) > 0;
      }
    }
  }
  return has_overflowed;
}

template <class Format, class Number>
bool update_in_widest_vectors(const LowRankBlock<Number>& block) {
#ifdef __x86_64__
  if (vector_unit() == VectorUnit::avx512) {
    return run_on_avx512<update_in_tiles<Format, 64, Number>>(block);
  }
  if (vector_unit() == VectorUnit::avx2) {
    return run_on_avx2<update_in_tiles<Format, 32, Number>>(block);
  }
#endif
  return update_in_tiles<Format, 16>(block);
}

}  // namespace

bool add_low_rank(const LowRankBlock<float>& block) {
  if (block.dtype == DType::bfloat16) return update_in_widest_vectors<BFloat16>(block);
  if (block.dtype == DType::float16) return update_in_widest_vectors<Float16>(block);
  return update_in_widest_vectors<Float32>(block);
}

bool add_low_rank(const LowRankBlock<double>& block) {
  return update_in_widest_vectors<Float64>(block);
}

}  // namespace shardkit
