#include "lib/geometry/box_index.hpp"

#include <algorithm>
#include <numeric>

namespace shardkit {
namespace {
constexpr uint32_t kLeafBoxes = 8;
}

BoxIndex::BoxIndex(const BoxList& boxes)
    : boxes_(boxes), order_(boxes.size()), bounds_(boxes.ndim()) {
  std::iota(order_.begin(), order_.end(), 0);
  if (!boxes.empty()) build(0, static_cast<uint32_t>(boxes.size()));
}

void BoxIndex::build(uint32_t begin, uint32_t end) {
  Box bounds = boxes_[order_[begin]].copy();
  size_t split_dim = 0;
  double most_layers = 0;
  for (size_t dim = 0; dim < boxes_.ndim(); ++dim) {
    int64_t low = bounds.offsets[dim];
    int64_t high = low;
    double total_size = 1;  // Not 0, since it is divided by.
    for (uint32_t i = begin; i < end; ++i) {
      const BoxView box = boxes_[order_[i]];
      low = std::min(low, box.begin(dim));
      high = std::max(high, box.end(dim));
      total_size += static_cast<double>(box.size(dim));
    }
    bounds.offsets[dim] = low;
    bounds.sizes[dim] = high - low;
    // Split on the dim along which the most boxes lie end to end, so that the halves overlap least.
    if (const double layers = static_cast<double>(high - low) / total_size; layers > most_layers) {
      most_layers = layers;
      split_dim = dim;
    }
  }
  const size_t branch = branches_.size();
  branches_.push_back({.begin = begin, .end = end});
  bounds_.push_back(bounds);
  if (end - begin > kLeafBoxes && boxes_.ndim() > 0) {
    const uint32_t middle = begin + (end - begin) / 2;
    std::nth_element(order_.begin() + begin, order_.begin() + middle, order_.begin() + end,
                     [&](uint32_t a, uint32_t b) {
                       return boxes_[a].begin(split_dim) < boxes_[b].begin(split_dim);
                     });
    build(begin, middle);
    build(middle, end);
  }
  branches_[branch].after = static_cast<uint32_t>(branches_.size());
}

std::vector<uint32_t> BoxIndex::find(BoxView region) const {
  std::vector<uint32_t> found;
  find(region, found);
  return found;
}

void BoxIndex::find(BoxView region, std::vector<uint32_t>& found) const {
  found.clear();
  for (uint32_t at = 0; at < branches_.size();) {
    const Branch& branch = branches_[at];
    if (!crosses(bounds_[at], region)) {
      at = branch.after;
      continue;
    }
    const bool is_leaf = branch.after == at + 1;
    if (is_leaf) {
      for (uint32_t i = branch.begin; i < branch.end; ++i) {
        if (crosses(boxes_[order_[i]], region)) found.push_back(order_[i]);
      }
    }
    ++at;
  }
  std::sort(found.begin(), found.end());
}

}  // namespace shardkit
