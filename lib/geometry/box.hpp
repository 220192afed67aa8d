/// Boxes and grids: sets of a tensor's elements. They know nothing of files.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/base/errors.hpp"
#include "lib/base/position_index.hpp"
#include "lib/base/shared_vector.hpp"
#include "shardkit/types.hpp"

namespace shardkit {

using Dims = std::span<const int64_t>;

/// A box whose numbers live elsewhere: in a Box or a BoxList.
class BoxView {
 public:
  BoxView() = default;
  BoxView(const int64_t* offsets, const int64_t* sizes, size_t ndim)
      : offsets_(offsets), sizes_(sizes), ndim_(ndim) {}
  BoxView(const Box& box) : BoxView(box.offsets.data(), box.sizes.data(), box.sizes.size()) {}

  [[nodiscard]] size_t ndim() const { return ndim_; }
  [[nodiscard]] Dims offsets() const { return {offsets_, ndim_}; }
  [[nodiscard]] Dims sizes() const { return {sizes_, ndim_}; }
  [[nodiscard]] int64_t begin(size_t dim) const { return offsets_[dim]; }
  [[nodiscard]] int64_t size(size_t dim) const { return sizes_[dim]; }
  /// The first index past the box.
  [[nodiscard]] int64_t end(size_t dim) const { return offsets_[dim] + sizes_[dim]; }

  [[nodiscard]] bool empty() const {
    for (size_t dim = 0; dim < ndim_; ++dim) {
      if (sizes_[dim] <= 0) return true;
    }
    return false;
  }

  [[nodiscard]] Box copy() const {
    return {Shape(offsets_, offsets_ + ndim_), Shape(sizes_, sizes_ + ndim_)};
  }

 private:
  const int64_t* offsets_ = nullptr;
  const int64_t* sizes_ = nullptr;
  size_t ndim_ = 0;
};

/// Boxes of one ndim in one flat array, since a state dict can have millions. Copies share the
/// array.
class BoxList {
 public:
  explicit BoxList(size_t ndim = 0) : ndim_(static_cast<uint32_t>(ndim)) {}

  [[nodiscard]] size_t ndim() const { return ndim_; }
  [[nodiscard]] size_t size() const { return count_; }
  [[nodiscard]] bool empty() const { return count_ == 0; }

  /// The view is valid until the next push_back().
  BoxView operator[](size_t index) const {
    const int64_t* at = numbers_.data() + 2 * index * ndim_;
    return {at, at + ndim_, ndim_};
  }

  void reserve(size_t count) { numbers_.reserve(2 * count * ndim_); }

  /// `box` has this list's ndim and does not point into it.
  void push_back(BoxView box) {
    int64_t* at = numbers_.grow(2 * ndim());
    for (size_t dim = 0; dim < ndim(); ++dim) {
      at[dim] = box.begin(dim);
      at[ndim() + dim] = box.size(dim);
    }
    ++count_;
  }

  /// Each box's offsets and then its sizes. Lists that share their array give the same address.
  [[nodiscard]] Dims numbers() const { return {numbers_.data(), numbers_.size()}; }

  friend bool operator==(const BoxList&, const BoxList&) = default;

 private:
  SharedVector<int64_t> numbers_;
  uint32_t ndim_;
  uint32_t count_ = 0;
};

/// Lets equal lists share one array. A model has few shapes, and so few ways to cut them.
class BoxListPool {
 public:
  /// A list that equals `boxes`.
  [[nodiscard]] BoxList shared(const BoxList& boxes);

 private:
  std::vector<BoxList> lists_;
  PositionIndex index_;
};

[[nodiscard]] bool same_dims(Dims a, Dims b);
[[nodiscard]] bool same_box(BoxView a, BoxView b);
/// Orders by offsets, then by sizes.
[[nodiscard]] bool box_less(BoxView a, BoxView b);
[[nodiscard]] size_t hash_dims(Dims dims);

/// The box of a whole tensor, and a list of just that box.
[[nodiscard]] Box whole_box(Dims shape);
[[nodiscard]] BoxList whole_box_list(Dims shape);

/// The product of `sizes`, which checked_volume() has accepted.
[[nodiscard]] inline int64_t volume(Dims sizes) {
  // An empty box may have huge sizes beside its 0. Unsigned, their overflow is harmless.
  std::uint64_t product = 1;
  for (const int64_t size : sizes) product *= static_cast<std::uint64_t>(size);
  return static_cast<int64_t>(product);
}

/// The product of `sizes`; nothing if one is negative or the non-zero ones overflow.
[[nodiscard]] std::optional<int64_t> checked_volume(Dims sizes);

/// PyTorch's test: on every dim, each box begins before the other ends. An empty box strictly
/// inside another one passes it.
[[nodiscard]] inline bool crosses(BoxView a, BoxView b) {
  for (size_t dim = 0; dim < a.ndim(); ++dim) {
    if (a.begin(dim) >= b.end(dim) || b.begin(dim) >= a.end(dim)) return false;
  }
  return true;
}

[[nodiscard]] bool contains(BoxView outer, BoxView inner);

/// Whether `box` lies in a tensor of `shape`. Safe for any numbers. An empty box may lie anywhere.
[[nodiscard]] bool within_bounds(BoxView box, Dims shape);

/// Whether sums and differences of the box's bounds are safe to take.
[[nodiscard]] bool has_tame_bounds(BoxView box);

/// Whether a box from outside has `ndim` offsets and as many sizes, as a BoxView takes for granted.
[[nodiscard]] inline bool has_ndim(const Box& box, size_t ndim) {
  return box.offsets.size() == ndim && box.sizes.size() == ndim;
}

/// The result has a size of 0 where the boxes do not meet.
[[nodiscard]] Box intersection(BoxView a, BoxView b);

/// Grows `box` by `next` if the two together are a box, and says whether it did.
bool absorb(Box& box, BoxView next);

/// The strides, in elements, of a tensor that is stored row by row.
[[nodiscard]] Shape row_major_strides(Dims sizes);

/// Where the element at `position` lies in memory that holds `frame` with `strides`.
[[nodiscard]] int64_t offset_in(BoxView frame, Dims strides, Dims position);

/// The coordinates of the element that is `index`th in `box`, row by row.
[[nodiscard]] Shape position_in(BoxView box, int64_t index);

/// How many elements of `part` lie end to end at a time in the row-major `frame`.
[[nodiscard]] int64_t run_length(BoxView part, BoxView frame);

/// The fewest boxes that hold elements [begin, end) of a row-major tensor, in order.
[[nodiscard]] std::vector<Box> boxes_of_flat_range(Dims shape, int64_t begin, int64_t end);
/// Adds the same boxes to a list.
void add_boxes_of_flat_range(Dims shape, int64_t begin, int64_t end, BoxList& boxes);

/// "[0:4, 2:6]"
[[nodiscard]] std::string to_string(BoxView box);

/// A box that may skip indices, such as every second row. On each dim it has `sizes` indices, which
/// start at `offsets` and lie `steps` apart. It is never empty, and its elements are numbered row
/// by row, as those of a box of its sizes are.
struct Grid {
  Shape offsets;
  Shape sizes;
  Shape steps;

  [[nodiscard]] size_t ndim() const { return sizes.size(); }
  [[nodiscard]] int64_t index(size_t dim, int64_t nth) const {
    return offsets[dim] + nth * steps[dim];
  }
  [[nodiscard]] int64_t last(size_t dim) const { return index(dim, sizes[dim] - 1); }

  /// The smallest box that holds the grid.
  [[nodiscard]] Box bounds() const;

  /// Which of the grid's indices lie in `box`, counted from its first on each dim. The result may
  /// be empty.
  [[nodiscard]] Box part_in(BoxView box) const;
};

}  // namespace shardkit
