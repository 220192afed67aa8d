#include "lib/geometry/box.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit {

BoxList BoxListPool::shared(const BoxList& boxes) {
  const size_t position = index_.find_or_add(hash_dims(boxes.numbers()), lists_.size(),
                                             [&](size_t other) { return lists_[other] == boxes; });
  if (position == lists_.size()) lists_.push_back(boxes);
  return lists_[position];
}

bool same_dims(Dims a, Dims b) {
  if (a.size() != b.size()) return false;
  for (size_t dim = 0; dim < a.size(); ++dim) {
    if (a[dim] != b[dim]) return false;
  }
  return true;
}

bool same_box(BoxView a, BoxView b) {
  return same_dims(a.offsets(), b.offsets()) && same_dims(a.sizes(), b.sizes());
}

bool box_less(BoxView a, BoxView b) {
  const bool tied = same_dims(a.offsets(), b.offsets());
  const Dims left = tied ? a.sizes() : a.offsets();
  const Dims right = tied ? b.sizes() : b.offsets();
  return std::lexicographical_compare(left.begin(), left.end(), right.begin(), right.end());
}

size_t hash_dims(Dims dims) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(dims.data()), dims.size_bytes()});
}

Box whole_box(Dims shape) { return {Shape(shape.size(), 0), Shape(shape.begin(), shape.end())}; }

BoxList whole_box_list(Dims shape) {
  BoxList list(shape.size());
  list.push_back(whole_box(shape));
  return list;
}

std::optional<int64_t> checked_volume(Dims sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (size < 0 || __builtin_mul_overflow(product, std::max<int64_t>(size, 1), &product)) {
      return std::nullopt;
    }
  }
  return volume(sizes);
}

bool contains(BoxView outer, BoxView inner) {
  for (size_t dim = 0; dim < outer.ndim(); ++dim) {
    if (inner.begin(dim) < outer.begin(dim) || inner.end(dim) > outer.end(dim)) return false;
  }
  return true;
}

bool within_bounds(BoxView box, Dims shape) {
  bool inside = true;
  for (size_t dim = 0; dim < box.ndim(); ++dim) {
    if (box.size(dim) < 0) return false;
    inside = inside && box.begin(dim) >= 0 && box.begin(dim) <= shape[dim] &&
             box.size(dim) <= shape[dim] - box.begin(dim);
  }
  return inside || box.empty();
}

Box intersection(BoxView a, BoxView b) {
  Box shared{Shape(a.ndim()), Shape(a.ndim())};
  for (size_t dim = 0; dim < a.ndim(); ++dim) {
    shared.offsets[dim] = std::max(a.begin(dim), b.begin(dim));
    shared.sizes[dim] =
        std::max<int64_t>(0, std::min(a.end(dim), b.end(dim)) - shared.offsets[dim]);
  }
  return shared;
}

bool absorb(Box& box, BoxView next) {
  std::optional<size_t> along;
  for (size_t dim = 0; dim < next.ndim(); ++dim) {
    if (box.offsets[dim] == next.begin(dim) && box.sizes[dim] == next.size(dim)) continue;
    const bool touch =
        box.offsets[dim] + box.sizes[dim] == next.begin(dim) || next.end(dim) == box.offsets[dim];
    if (along || !touch) return false;
    along = dim;
  }
  if (!along) return false;
  box.offsets[*along] = std::min(box.offsets[*along], next.begin(*along));
  box.sizes[*along] += next.size(*along);
  return true;
}

Shape row_major_strides(Dims sizes) {
  Shape strides(sizes.size(), 1);
  for (size_t dim = sizes.size(); dim-- > 1;) {
    strides[dim - 1] = strides[dim] * std::max<int64_t>(sizes[dim], 1);
  }
  return strides;
}

int64_t offset_in(BoxView frame, Dims strides, Dims position) {
  int64_t offset = 0;
  for (size_t dim = 0; dim < frame.ndim(); ++dim) {
    offset += (position[dim] - frame.begin(dim)) * strides[dim];
  }
  return offset;
}

Shape position_in(BoxView box, int64_t index) {
  Shape position(box.ndim());
  for (size_t dim = box.ndim(); dim-- > 0;) {
    position[dim] = box.begin(dim) + index % box.size(dim);
    index /= box.size(dim);
  }
  return position;
}

int64_t run_length(BoxView part, BoxView frame) {
  int64_t length = 1;
  for (size_t dim = part.ndim(); dim-- > 0;) {
    length *= part.size(dim);
    if (part.size(dim) != frame.size(dim)) break;
  }
  return length;
}

void add_boxes_of_flat_range(Dims shape, int64_t begin, int64_t end, BoxList& boxes) {
  if (begin >= end) return;
  if (shape.empty()) return boxes.push_back({});
  const size_t ndim = shape.size();
  Shape numbers(2 * ndim);
  const std::span offsets = std::span(numbers).first(ndim);
  const std::span sizes = std::span(numbers).last(ndim);
  while (begin < end) {
    int64_t stride = volume(shape);
    int64_t taken = 0;
    for (size_t dim = 0; dim < ndim; ++dim) {
      stride /= shape[dim];
      offsets[dim] = begin / stride % shape[dim];
      sizes[dim] = taken > 0 ? shape[dim] : 1;
      // The box runs along the outermost dim whose stride divides `begin` and fits in what is left.
      if (taken > 0 || begin % stride != 0 || end - begin < stride) continue;
      sizes[dim] = std::min((end - begin) / stride, shape[dim] - offsets[dim]);
      taken = sizes[dim] * stride;
    }
    boxes.push_back({offsets.data(), sizes.data(), ndim});
    begin += taken;
  }
}

std::vector<Box> boxes_of_flat_range(Dims shape, int64_t begin, int64_t end) {
  BoxList list(shape.size());
  add_boxes_of_flat_range(shape, begin, end, list);
  std::vector<Box> boxes;
  for (size_t i = 0; i < list.size(); ++i) boxes.push_back(list[i].copy());
  return boxes;
}

std::string to_string(BoxView box) { return format_box(box.offsets(), box.sizes()); }

bool has_tame_bounds(BoxView box) {
  constexpr int64_t kMost = int64_t{1} << 60;
  for (size_t dim = 0; dim < box.ndim(); ++dim) {
    if (box.begin(dim) < -kMost || box.begin(dim) > kMost || box.size(dim) > kMost) return false;
  }
  return true;
}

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
