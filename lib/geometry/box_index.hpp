#pragma once

#include <vector>

#include "lib/geometry/box.hpp"

namespace shardkit {

/// Finds the boxes that cross a region in logarithmic time, for rows, columns and grids alike.
/// It is a tree of bounding boxes, halved at each level.
class BoxIndex {
 public:
  /// `boxes` must outlive the index and stay unchanged.
  explicit BoxIndex(const BoxList& boxes);

  /// The positions, ascending, of the boxes for which crosses() holds.
  [[nodiscard]] std::vector<uint32_t> find(BoxView region) const;
  /// The same, into a list that the caller uses again.
  void find(BoxView region, std::vector<uint32_t>& found) const;

 private:
  /// Holds the boxes order_[begin] up to order_[end]. Branches are stored depth first, so those
  /// beneath a branch follow it directly.
  struct Branch {
    uint32_t begin = 0;
    uint32_t end = 0;
    uint32_t after = 0;  ///< The first branch that is not beneath this one.
  };

  void build(uint32_t begin, uint32_t end);

  const BoxList& boxes_;
  std::vector<uint32_t> order_;
  std::vector<Branch> branches_;
  BoxList bounds_;  ///< The bounding box of each branch.
};

}  // namespace shardkit
