#include "lib/geometry/coverage.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"

namespace shardkit {
namespace {

/// Adds `box` to `merged`, joining it with the latest boxes for as long as they form a box.
void push_merging(std::vector<Box>& merged, BoxView box) {
  const bool joined_last = !merged.empty() && absorb(merged.back(), box);
  if (!joined_last) merged.push_back(box.copy());
  while (merged.size() > 1) {
    const bool joined = absorb(merged[merged.size() - 2], merged.back());
    if (!joined) break;
    merged.pop_back();
  }
}

/// Most checkpoints list a tensor's chunks in order, and one pass then proves that they tile it.
bool tile_in_order(const Box& whole, const BoxList& boxes, std::span<const uint32_t> members) {
  std::vector<Box> merged;
  for (const uint32_t member : members) {
    push_merging(merged, boxes[member]);
    // Chunks in order leave at most one unfinished box for each dim.
    if (merged.size() > whole.sizes.size() + 1) return false;
  }
  return merged.size() == 1 && merged[0] == whole;
}

/// Halves a region at the boxes' edges until each part meets no box or lies within one.
class CoverageSearch {
 public:
  CoverageSearch(const Box& whole, const BoxList& boxes, Coverage& result)
      : whole_(whole),
        boxes_(boxes),
        result_(result),
        budget_(static_cast<int64_t>(4 * boxes.size()), "the arrangement of chunks") {}

  void search(Box& region, const std::vector<uint32_t>& members) {
    budget_.spend(members.size() + 1);
    if (members.empty()) {
      const Box gap = intersection(region, whole_);
      if (!BoxView(gap).empty()) push_merging(result_.gaps, gap);
      return;
    }
    const auto cover = std::find_if(members.begin(), members.end(), [&](uint32_t member) {
      return contains(boxes_[member], region);
    });
    if (cover != members.end()) {
      for (const uint32_t member : members) {
        if (member != *cover) result_.overlaps.emplace_back(std::minmax(member, *cover));
      }
      return;
    }
    const auto [dim, cut] = choose_cut(region, members);
    const int64_t begin = region.offsets[dim];
    const int64_t size = region.sizes[dim];
    search_slab(region, dim, begin, cut, members);
    search_slab(region, dim, cut, begin + size, members);
    region.offsets[dim] = begin;
    region.sizes[dim] = size;
  }

 private:
  void search_slab(Box& region, size_t dim, int64_t begin, int64_t end,
                   const std::vector<uint32_t>& members) {
    region.offsets[dim] = begin;
    region.sizes[dim] = end - begin;
    std::vector<uint32_t> inside;
    for (const uint32_t member : members) {
      if (boxes_[member].begin(dim) < end && boxes_[member].end(dim) > begin) {
        inside.push_back(member);
      }
    }
    search(region, inside);
  }

  /// The dim and the index at which to halve `region`. Each dim offers the median of the boxes'
  /// edges, and the cut that leaves the fewest boxes on its fuller side wins.
  std::pair<size_t, int64_t> choose_cut(BoxView region, const std::vector<uint32_t>& members) {
    std::pair<size_t, int64_t> best;
    size_t fewest = members.size() + 1;
    for (size_t dim = 0; dim < region.ndim(); ++dim) {
      edges_.clear();
      for (const uint32_t member : members) {
        const BoxView box = boxes_[member];
        if (box.begin(dim) > region.begin(dim)) edges_.push_back(box.begin(dim));
        if (box.end(dim) < region.end(dim)) edges_.push_back(box.end(dim));
      }
      if (edges_.empty()) continue;
      const auto middle = edges_.begin() + std::ssize(edges_) / 2;
      std::nth_element(edges_.begin(), middle, edges_.end());
      size_t below = 0;
      size_t above = 0;
      for (const uint32_t member : members) {
        below += boxes_[member].begin(dim) < *middle ? 1 : 0;
        above += boxes_[member].end(dim) > *middle ? 1 : 0;
      }
      if (std::max(below, above) < fewest) {
        fewest = std::max(below, above);
        best = {dim, *middle};
      }
    }
    return best;
  }

  const Box& whole_;
  const BoxList& boxes_;
  Coverage& result_;
  WorkBudget budget_;
  std::vector<int64_t> edges_;
};

/// The search cuts one missing region into several boxes, which should be reported as one.
void merge_gaps(std::vector<Box>& gaps) {
  constexpr size_t kMostWorthMerging = 500;
  bool changed = gaps.size() <= kMostWorthMerging;
  while (changed) {
    changed = false;
    for (size_t i = 0; i < gaps.size(); ++i) {
      for (size_t j = gaps.size() - 1; j > i; --j) {
        const bool joined = absorb(gaps[i], gaps[j]);
        if (!joined) continue;
        gaps.erase(gaps.begin() + static_cast<int64_t>(j));
        changed = true;
      }
    }
  }
  std::sort(gaps.begin(), gaps.end(), [](const Box& a, const Box& b) { return box_less(a, b); });
}

void grow_to_hold(Box& hull, BoxView box) {
  for (size_t dim = 0; dim < box.ndim(); ++dim) {
    const int64_t end = std::max(BoxView(hull).end(dim), box.end(dim));
    hull.offsets[dim] = std::min(hull.offsets[dim], box.begin(dim));
    hull.sizes[dim] = end - hull.offsets[dim];
  }
}

}  // namespace

Coverage find_coverage(Dims shape, const BoxList& boxes) {
  Coverage result;
  const bool is_one_whole_box =
      boxes.size() == 1 && same_dims(boxes[0].sizes(), shape) && within_bounds(boxes[0], shape);
  if (is_one_whole_box) return result;
  const Box whole = whole_box(shape);
  Box hull = whole;
  std::vector<uint32_t> members;
  members.reserve(boxes.size());
  for (uint32_t i = 0; i < boxes.size(); ++i) {
    const BoxView box = boxes[i];
    const bool inside = within_bounds(box, shape);
    if (!inside) result.out_of_bounds.push_back(i);
    if (box.empty()) continue;
    if (!inside) {
      // Boxes can overlap outside the tensor too, so the search covers a hull around them all,
      // except those whose numbers could overflow.
      if (!has_tame_bounds(box) || !has_tame_bounds(whole)) continue;
      grow_to_hold(hull, box);
    }
    members.push_back(i);
  }
  if (BoxView(hull).empty() || tile_in_order(whole, boxes, members)) return result;

  CoverageSearch(whole, boxes, result).search(hull, members);
  std::sort(result.overlaps.begin(), result.overlaps.end());
  result.overlaps.erase(std::unique(result.overlaps.begin(), result.overlaps.end()),
                        result.overlaps.end());
  merge_gaps(result.gaps);
  return result;
}

}  // namespace shardkit
