/// Boxes that may skip indices, such as every second row.
#pragma once

#include "lib/geometry/box.hpp"

namespace shardkit {

/// On each dim it has `sizes` indices, which start at `offsets` and lie `steps` apart. It is never
/// empty, and its elements are numbered row by row, as those of a box of its sizes are.
struct Grid {
  Shape offsets;
  Shape sizes;
  Shape steps;

  [[nodiscard]] size_t ndim() const { return sizes.size(); }
  [[nodiscard]] int64_t index(size_t dim, int64_t nth) const {
    return offsets[dim] + nth * steps[dim];
  }
  [[nodiscard]] int64_t last(size_t dim) const { return index(dim, sizes[dim] - 1); }

  /// The smallest box that holds it.
  [[nodiscard]] Box bounds() const;

  /// Which of its indices lie in `box`, counted from its first on each dim. It may be empty.
  [[nodiscard]] Box part_in(BoxView box) const;
};

}  // namespace shardkit
