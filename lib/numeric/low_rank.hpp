/// Adding the product of two thin matrices to a block of weights, and rounding the sum once.
#pragma once

#include "lib/numeric/dtype.hpp"

namespace shardkit {

/// The kernel reads whole vectors, so this many numbers must follow the last row of `right`.
constexpr int64_t kLowRankPadding = 80;

/// weights = (weights + scale * left * right) * row_factors * column_factors, computed in `Number`.
/// That is double for float64 weights, and float for those of the other castable dtypes. All
/// matrices are stored row by row, and strides count elements.
template <class Number>
struct LowRankBlock {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t rank = 0;
  Number scale = 1;
  const Number* left = nullptr;   ///< [rows, rank]
  const Number* right = nullptr;  ///< [rank, columns]
  int64_t right_stride = 0;
  const Number* row_factors = nullptr;     ///< Optional.
  const Number* column_factors = nullptr;  ///< Optional.

  DType dtype = DType::float32;
  char* weights = nullptr;  ///< It need not be aligned.
  int64_t stride = 0;
};

/// An element's bits depend neither on the block that it is in, nor on the vector unit. Returns
/// whether the rounding has made infinity of a finite number.
bool add_low_rank(const LowRankBlock<float>& block);
bool add_low_rank(const LowRankBlock<double>& block);

}  // namespace shardkit
