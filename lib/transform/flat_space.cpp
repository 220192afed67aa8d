#include "lib/transform/flat_space.hpp"

#include <algorithm>
#include <numeric>

namespace shardkit {

void FlatSpace::add(int64_t begin, int64_t length, Chunk chunk) {
  segments_.push_back({begin, length, chunk});
  size_ = std::max(size_, begin + length);
}

void FlatSpace::carve(StateDictBuilder& builder, size_t entry, const Stretch& stretch) const {
  if (builder.so_far().entries()[entry].unusable()) return;
  const Shape shape = builder.so_far().entries()[entry].shape;
  std::vector<size_t> order = stretch.memory_order;
  if (order.empty()) {
    order.resize(shape.size());
    std::iota(order.begin(), order.end(), 0);
  }
  Shape stored_shape;
  for (const size_t dim : order) stored_shape.push_back(shape[dim]);
  const Shape stored_strides = row_major_strides(stored_shape);

  const int64_t shift = stretch.tensor_begin - stretch.flat_begin;
  for (const Segment& segment : segments_) {
    int64_t at = std::max(segment.begin, stretch.flat_begin);
    const int64_t end =
        std::min(segment.begin + segment.length, stretch.flat_begin + stretch.length);
    for (const Box& stored : boxes_of_flat_range(stored_shape, at + shift, end + shift)) {
      View view = builder.so_far().own_view(segment.chunk);
      // The stride of a single element means nothing, and so may be any number.
      const int64_t step = segment.length > 1 ? view.strides.at(0) : 0;
      view.offset += (at - segment.begin) * step;
      view.strides.resize(shape.size());
      Box box = stored;
      for (size_t i = 0; i < order.size(); ++i) {
        box.offsets[order[i]] = stored.offsets[i];
        box.sizes[order[i]] = stored.sizes[i];
        view.strides[order[i]] = stored.sizes[i] > 1 ? stored_strides[i] * step : 1;
      }
      const uint32_t view_number = builder.add_view(std::move(view));
      builder.add_chunk(entry, box, {segment.chunk.rank, segment.chunk.record, view_number});
      at += volume(box.sizes);
    }
  }
}

}  // namespace shardkit
