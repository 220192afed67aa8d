#include "lib/geometry/grid.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"

namespace shardkit {

Box Grid::bounds() const {
  Box box{offsets, sizes};
  for (size_t dim = 0; dim < ndim(); ++dim) box.sizes[dim] = last(dim) + 1 - offsets[dim];
  return box;
}

Box Grid::part_in(BoxView box) const {
  Box part{offsets, sizes};
  for (size_t dim = 0; dim < ndim(); ++dim) {
    const auto count_before = [&](int64_t end) {
      return std::min(ceil_div(std::max<int64_t>(end - offsets[dim], 0), steps[dim]), sizes[dim]);
    };
    part.offsets[dim] = count_before(box.begin(dim));
    part.sizes[dim] = count_before(box.end(dim)) - part.offsets[dim];
  }
  return part;
}

}  // namespace shardkit
