/// Elements that lie in memory at regular steps.
#pragma once

#include <optional>

#include "lib/geometry/box.hpp"

namespace shardkit {

/// Counts the elements from the first to the last that a non-empty view touches, gaps included.
/// Returns nothing if a stride is negative or the count overflows.
[[nodiscard]] std::optional<int64_t> strided_span(Dims sizes, Dims strides);

/// Whether the view has no gaps and repeats no element, in whatever order its dims lie.
[[nodiscard]] bool is_dense(Dims sizes, Dims strides);

/// Whether the view is dense and in row-major order.
[[nodiscard]] bool is_row_major(Dims sizes, Dims strides);

/// How many gaps lie between a non-empty view's runs of neighbouring elements, in whatever order
/// its dims lie.
[[nodiscard]] int64_t count_gaps(Dims sizes, Dims strides);

/// The dims from the smallest stride to the largest.
[[nodiscard]] std::vector<size_t> dims_by_stride(Dims strides);

/// Copies a non-empty block of `sizes` elements. Strides count elements.
void copy_strided(char* to, Dims to_strides, const char* from, Dims from_strides, Dims sizes,
                  int64_t element_bytes);

/// Whether the dims lie in another order than row by row. False if `shape` and `strides` differ in
/// length.
[[nodiscard]] bool is_transposed(Dims shape, Dims strides);

/// The strides that keep the dims in the order of `strides`, and leave no gaps.
[[nodiscard]] Shape dense_strides_like(Dims sizes, Dims strides);

}  // namespace shardkit
