#include "lib/read/tiling.hpp"

#include <algorithm>

#include "lib/geometry/strided.hpp"

namespace shardkit {
namespace {

/// Steps `tile` through `box` on the first `ndim` dims, like an odometer. False after the last.
bool advance_tile(Box& tile, BoxView box, Dims steps, size_t ndim) {
  for (size_t dim = ndim; dim-- > 0;) {
    tile.offsets[dim] += steps[dim];
    const bool wraps = tile.offsets[dim] >= box.end(dim);
    if (wraps) tile.offsets[dim] = box.begin(dim);
    tile.sizes[dim] = std::min(steps[dim], box.end(dim) - tile.offsets[dim]);
    if (!wraps) return true;
  }
  return false;
}

/// Makes blocks whole on `dim`, if they can pay for it with at most half of their longest other
/// side. Their runs in the source then join, with no short gaps that would be read through.
void complete_dim(Shape& extents, BoxView box, size_t dim, int64_t most_elements) {
  Shape others = extents;
  others[dim] = 1;
  const size_t longest = std::max_element(others.begin(), others.end()) - others.begin();
  const int64_t room = most_elements / box.size(dim) / (volume(others) / others[longest]);
  // A side that is whole joins the runs in the target, and short writes cost more than short reads.
  if (others[longest] == box.size(longest) || 2 * room < others[longest]) return;
  others[longest] = std::min(others[longest], room);
  others[dim] = box.size(dim);
  extents = std::move(others);
}

}  // namespace

void for_each_band(BoxView box, int64_t most_elements, const BoxList& chunks,
                   const BoxVisitor& visit) {
  if (box.empty()) return;
  if (volume(box.sizes()) <= most_elements) {
    visit(box.copy());
    return;
  }
  const Shape strides = row_major_strides(box.sizes());
  size_t dim = 0;
  while (strides[dim] > most_elements) ++dim;

  std::vector<int64_t> edges;
  for (size_t i = 0; i < chunks.size(); ++i) {
    if (!chunks[i].empty() && crosses(chunks[i], box)) edges.push_back(chunks[i].end(dim));
  }
  std::sort(edges.begin(), edges.end());

  const Shape ones(dim, 1);
  Box band = box.copy();
  std::fill_n(band.sizes.begin(), dim, 1);
  do {
    for (int64_t begin = box.begin(dim); begin < box.end(dim); begin += band.sizes[dim]) {
      int64_t end = std::min(begin + most_elements / strides[dim], box.end(dim));
      // Unless this band is the last, pull its end back to the last edge of a chunk inside it.
      const auto past = std::upper_bound(edges.begin(), edges.end(), end);
      if (end < box.end(dim) && past != edges.begin()) {
        const int64_t last_edge = *std::prev(past);
        if (last_edge > begin) end = last_edge;
      }
      band.offsets[dim] = begin;
      band.sizes[dim] = end - begin;
      visit(band);
    }
  } while (advance_tile(band, box, ones, dim));
}

void for_each_block(BoxView box, int64_t most_elements, Dims strides, const BoxVisitor& visit) {
  if (box.empty()) return;
  Shape extents(box.ndim(), 1);
  // Lengthens the runs of one order, by doubling its innermost dim that is not yet whole.
  const auto grow = [&](const std::vector<size_t>& innermost_first) {
    for (const size_t dim : innermost_first) {
      if (extents[dim] == box.size(dim)) continue;
      const int64_t grown = std::min(2 * extents[dim], box.size(dim));
      if (volume(extents) / extents[dim] * grown > most_elements) return false;
      extents[dim] = grown;
      return true;
    }
    return false;
  };
  const std::vector<size_t> source_order = dims_by_stride(strides);
  const std::vector<size_t> target_order = dims_by_stride(row_major_strides(box.sizes()));
  for (bool grew = true; grew;) {
    const bool grew_for_target = grow(target_order);
    const bool grew_for_source = grow(source_order);
    grew = grew_for_target || grew_for_source;
  }
  const auto innermost = std::find_if(source_order.begin(), source_order.end(),
                                      [&](size_t dim) { return box.size(dim) > 1; });
  if (innermost != source_order.end()) complete_dim(extents, box, *innermost, most_elements);
  Box block{box.copy().offsets, extents};
  do {
    visit(block);
  } while (advance_tile(block, box, extents, box.ndim()));
}

void for_each_uncut_slab(Dims shape, int64_t least_elements, const BoxList& chunks,
                         const BoxVisitor& visit) {
  Box slab = whole_box(shape);
  if (BoxView(slab).empty()) return;
  if (shape.empty()) {
    visit(slab);
    return;
  }
  std::vector<std::pair<int64_t, int64_t>> rows;
  for (size_t i = 0; i < chunks.size(); ++i) {
    if (!chunks[i].empty()) rows.emplace_back(chunks[i].begin(0), chunks[i].end(0));
  }
  std::sort(rows.begin(), rows.end());
  int64_t reached = 0;  // The furthest end of the chunks so far; a cut before it would split one.
  for (const auto& [begin, end] : rows) {
    slab.sizes[0] = begin - slab.offsets[0];
    if (begin >= reached && volume(slab.sizes) >= least_elements) {
      visit(slab);
      slab.offsets[0] = begin;
    }
    reached = std::max(reached, end);
  }
  slab.sizes[0] = shape[0] - slab.offsets[0];
  visit(slab);
}

}  // namespace shardkit
