#pragma once

#include <utility>
#include <vector>

#include "lib/geometry/box.hpp"

namespace shardkit {

/// How a list of boxes fails to tile a tensor. Numbers are positions in that list.
struct Coverage {
  std::vector<uint32_t> out_of_bounds;
  /// Not every pair is listed, but at least one wherever elements are held twice.
  std::vector<std::pair<uint32_t, uint32_t>> overlaps;
  std::vector<Box> gaps;

  [[nodiscard]] bool tiles() const {
    return out_of_bounds.empty() && overlaps.empty() && gaps.empty();
  }
};

/// Finds how `boxes` fail to tile a tensor of `shape`. Empty boxes are ignored. `shape` has passed
/// checked_volume(); the boxes may hold any numbers. Takes about n log n steps, and throws a
/// `limit` Fault on boxes contrived to take more.
[[nodiscard]] Coverage find_coverage(Dims shape, const BoxList& boxes);

}  // namespace shardkit
