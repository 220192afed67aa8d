#include "lib/read/view_pieces.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

namespace shardkit {
namespace {

// Here a "dim" is one of the tensor, and an "axis" is one of the view. An axis moves some way along
// each dim with each step. A view lies on a grid unless those moves pass the end of a dim, and so
// wrap around into the next row.

/// Drops the axes of size 1, and joins the neighbours that continue each other on both sides.
StridedCopy simplified(const StridedCopy& copy) {
  StridedCopy simple{.from_offset = copy.from_offset, .to_offset = copy.to_offset};
  for (size_t axis = 0; axis < copy.sizes.size(); ++axis) {
    const int64_t size = copy.sizes[axis];
    if (size == 1) continue;
    if (!simple.sizes.empty() && simple.from_strides.back() == size * copy.from_strides[axis] &&
        simple.to_strides.back() == size * copy.to_strides[axis]) {
      simple.sizes.back() *= size;
      simple.from_strides.back() = copy.from_strides[axis];
      simple.to_strides.back() = copy.to_strides[axis];
    } else {
      simple.sizes.push_back(size);
      simple.from_strides.push_back(copy.from_strides[axis]);
      simple.to_strides.push_back(copy.to_strides[axis]);
    }
  }
  return simple;
}

StridedCopy slice_of_axis(StridedCopy copy, size_t axis, int64_t begin, int64_t end) {
  copy.from_offset += begin * copy.from_strides[axis];
  copy.to_offset += begin * copy.to_strides[axis];
  copy.sizes[axis] = end - begin;
  if (copy.sizes[axis] > 1) return copy;
  for (Shape* numbers : {&copy.sizes, &copy.from_strides, &copy.to_strides}) {
    numbers->erase(numbers->begin() + static_cast<int64_t>(axis));
  }
  return copy;
}

/// Makes two axes of one, whose size is a multiple of `inner_size`.
StridedCopy folded(StridedCopy copy, size_t axis, int64_t inner_size) {
  const auto insert_outer = [&](Shape& numbers, int64_t number) {
    numbers.insert(numbers.begin() + static_cast<int64_t>(axis), number);
  };
  insert_outer(copy.sizes, copy.sizes[axis] / inner_size);
  copy.sizes[axis + 1] = inner_size;
  insert_outer(copy.from_strides, copy.from_strides[axis] * inner_size);
  insert_outer(copy.to_strides, copy.to_strides[axis] * inner_size);
  return copy;
}

class ViewCutter {
 public:
  ViewCutter(Dims shape, Dims stored_strides)
      : tensor_(whole_box(shape)), stored_strides_(stored_strides) {}

  void run(const StridedCopy& whole, const std::function<bool(const ViewPiece&)>& take) {
    pending_.push_back(simplified(whole));
    while (!pending_.empty()) {
      copy_ = std::move(pending_.back());
      pending_.pop_back();
      locate();
      if (const std::optional<size_t> dim = innermost_wrapping_dim()) {
        cut_at_end_of(*dim);
      } else if (!take(piece())) {
        halve();
      }
    }
  }

 private:
  void locate() {
    first_ = position_in(tensor_, copy_.from_offset);
    last_ = first_;
    moves_.clear();
    for (size_t axis = 0; axis < copy_.sizes.size(); ++axis) {
      moves_.push_back(position_in(tensor_, copy_.from_strides[axis]));
      for (size_t dim = 0; dim < last_.size(); ++dim) {
        last_[dim] += (copy_.sizes[axis] - 1) * moves_[axis][dim];
      }
    }
  }

  [[nodiscard]] std::optional<size_t> innermost_wrapping_dim() const {
    for (size_t dim = last_.size(); dim-- > 0;) {
      if (last_[dim] >= tensor_.sizes[dim]) return dim;
    }
    return std::nullopt;
  }

  void cut_at_end_of(size_t dim) {
    size_t axis = 0;
    for (size_t other = 1; other < moves_.size(); ++other) {
      if (moves_[other][dim] > moves_[axis][dim]) axis = other;
    }
    const int64_t size = copy_.sizes[axis];
    const int64_t move = moves_[axis][dim];
    const int64_t room = tensor_.sizes[dim] - 1 - (last_[dim] - (size - 1) * move);
    const int64_t fitting = std::max<int64_t>(room, 0) / move + 1;
    if (fitting * move != tensor_.sizes[dim] || size < 2 * fitting) {
      cut(axis, fitting);
      return;
    }
    // The axis comes back to the same index in each round, so all whole rounds make one piece.
    const int64_t end = size / fitting * fitting;
    if (end < size) pending_.push_back(slice_of_axis(copy_, axis, end, size));
    pending_.push_back(folded(slice_of_axis(copy_, axis, 0, end), axis, fitting));
  }

  void halve() {
    // Where only one input is transposed, halving short rows would read the others once for each
    // half.
    constexpr int64_t kShortRow = 2048;
    const int64_t longest = std::ranges::max(copy_.sizes);
    Shape distances;
    for (size_t axis = 0; axis < copy_.sizes.size(); ++axis) {
      const int64_t stride = copy_.from_strides[axis];
      const bool is_spared = stride == 1 && copy_.sizes[axis] < std::min(kShortRow, longest);
      distances.push_back(is_spared ? -1 : stored_distance(stride, tensor_.sizes, stored_strides_));
    }
    const size_t axis = std::ranges::max_element(distances) - distances.begin();
    cut(axis, copy_.sizes.at(axis) / 2);
  }

  void cut(size_t axis, int64_t at) {
    pending_.push_back(slice_of_axis(copy_, axis, at, copy_.sizes[axis]));
    pending_.push_back(slice_of_axis(copy_, axis, 0, at));
  }

  [[nodiscard]] ViewPiece piece() const {
    Grid grid{.offsets = first_};
    for (size_t dim = 0; dim < first_.size(); ++dim) {
      int64_t step = 0;
      for (const Shape& move : moves_) step = std::gcd(step, move[dim]);
      grid.steps.push_back(std::max<int64_t>(step, 1));
      grid.sizes.push_back((last_[dim] - first_[dim]) / grid.steps[dim] + 1);
    }
    const Shape strides_of_dims = row_major_strides(grid.sizes);
    Shape strides(moves_.size());
    for (size_t axis = 0; axis < moves_.size(); ++axis) {
      for (size_t dim = 0; dim < first_.size(); ++dim) {
        strides[axis] += moves_[axis][dim] / grid.steps[dim] * strides_of_dims[dim];
      }
    }
    return {copy_, std::move(grid), std::move(strides)};
  }

  Box tensor_;
  Dims stored_strides_;
  std::vector<StridedCopy> pending_;  ///< The last is the next.

  StridedCopy copy_;
  std::vector<Shape> moves_;  ///< By axis, then by dim.
  Shape first_;
  Shape last_;  ///< Where the moves lead if none wraps around.
};

}  // namespace

void for_each_view_piece(const StridedCopy& whole, Dims shape, Dims stored_strides,
                         const std::function<bool(const ViewPiece&)>& take) {
  ViewCutter(shape, stored_strides).run(whole, take);
}

int64_t stored_distance(int64_t stride, Dims shape, Dims stored_strides) {
  constexpr double kFarthest = 0x1p52;
  double distance = 0;
  for (size_t dim = shape.size(); dim-- > 0;) {
    const int64_t move = dim == 0 ? stride : stride % shape[dim];
    distance += static_cast<double>(move) * static_cast<double>(stored_strides[dim]);
    stride /= shape[dim];
  }
  return static_cast<int64_t>(std::clamp(distance, 0.0, kFarthest));
}

}  // namespace shardkit
