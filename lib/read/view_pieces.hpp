/// Cutting a strided view of a row-major tensor into pieces that each lie on a grid of it.
#pragma once

#include <functional>

#include "lib/geometry/grid.hpp"

namespace shardkit {

/// Elements on their way from one place to another. All numbers count elements.
struct StridedCopy {
  Shape sizes;
  int64_t from_offset = 0;
  Shape from_strides;
  int64_t to_offset = 0;
  Shape to_strides;
};

struct ViewPiece {
  /// It counts from the start of the tensor, and has no dim of size 1.
  StridedCopy copy;
  /// Holds all that the piece copies, and starts with its first element.
  Grid grid;
  /// What stands for `copy.from_strides` in a buffer that holds just the grid.
  Shape strides_in_grid;
};

/// Visits pieces that together make up `whole`, which is not empty and lies within a row-major
/// tensor of `shape`. If `take` refuses a piece, it is halved where its elements lie furthest apart
/// by `stored_strides`, which are those of the tensor's dims. It must accept a single element.
void for_each_view_piece(const StridedCopy& whole, Dims shape, Dims stored_strides,
                         const std::function<bool(const ViewPiece&)>& take);

/// How far apart two elements lie by `stored_strides` if they are `stride` apart in a row-major
/// tensor of `shape`. It serves only to put dims in order, so it stops short of overflowing.
[[nodiscard]] int64_t stored_distance(int64_t stride, Dims shape, Dims stored_strides);

}  // namespace shardkit
