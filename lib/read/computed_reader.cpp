#include "lib/read/computed_reader.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

#include "lib/geometry/strided.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/read/storage_layouts.hpp"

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

  void run(const StridedCopy& whole, const std::function<bool(const ViewPatch&)>& take) {
    pending_.push_back(simplified(whole));
    while (!pending_.empty()) {
      copy_ = std::move(pending_.back());
      pending_.pop_back();
      locate();
      if (const std::optional<size_t> dim = innermost_wrapping_dim()) {
        cut_at_end_of(*dim);
      } else if (!take(patch())) {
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
    // The axis comes back to the same index in each round, so all whole rounds make one patch.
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

  [[nodiscard]] ViewPatch patch() const {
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
  std::vector<StridedCopy> pending_;  ///< A stack of the copies that are still to be cut.

  StridedCopy copy_;
  std::vector<Shape> moves_;  ///< How far each axis moves along each dim.
  Shape first_;
  Shape last_;  ///< Where the moves lead if none wraps around.
};

}  // namespace

void for_each_view_patch(const StridedCopy& whole, Dims shape, Dims stored_strides,
                         const std::function<bool(const ViewPatch&)>& take) {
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

void ComputedReader::read(ChunkRef chunk, const StridedCopy& copy, char* out) {
  const uint32_t record = chunk.chunk().record;
  const ComputedRecord& computed = *records_.source().state_dict().computed(record);
  if (record != latest_record_) {
    stored_strides_ = layout_of_computed(records_, computed).strides;
    latest_record_ = record;
  }
  const int64_t most_scratch = most_scratch_for(volume(copy.sizes) * element_bytes(computed.dtype));
  for_each_view_patch(copy, computed.shape, stored_strides_, [&](const ViewPatch& patch) {
    if (!is_worth_making(record, patch, most_scratch)) return false;
    make(chunk, patch, out);
    return true;
  });
}

/// A tile is sized to stay in the cache, and so should the scratch that it is made from. A larger
/// band was chosen to make the reads long, which cutting it up would undo.
int64_t ComputedReader::most_scratch_for(int64_t wanted_bytes) const {
  const int64_t tile_bytes = records_.source().budget().tile_bytes;
  return wanted_bytes > tile_bytes ? buffer_bytes() : std::min(2 * tile_bytes, buffer_bytes());
}

/// Whether the patch's grid fits the buffers and the cache, and has no long gaps that the patch
/// does not use.
bool ComputedReader::is_worth_making(uint32_t record, const ViewPatch& patch,
                                     int64_t most_scratch) const {
  if (patch.copy.sizes.empty()) return true;
  const Source& source = records_.source();
  const ComputedRecord& computed = *source.state_dict().computed(record);
  const int64_t width = element_bytes(computed.dtype);
  const int64_t grid_bytes = volume(patch.grid.sizes) * width;
  // A grid that is yet to be transposed should stay in the cache, as long as its halves still fill
  // several cache lines of each row that they go to.
  constexpr int64_t kLeastRowBytes = 512;
  if (grid_bytes > 4 * source.budget().tile_bytes &&
      is_transposed(patch.copy.sizes, patch.strides_in_grid) &&
      patch.copy.sizes.back() * width >= kLeastRowBytes) {
    return false;
  }
  const int64_t gap_bytes = grid_bytes - volume(patch.copy.sizes) * width;
  return grid_bytes <= buffer_bytes() &&
         computed.computation->scratch_bytes(patch.grid) <= most_scratch &&
         gap_bytes <=
             count_gaps(patch.copy.sizes, patch.strides_in_grid) * source.short_gap_bytes(record);
}

void ComputedReader::make(ChunkRef chunk, const ViewPatch& patch, char* out) {
  const StateDict& state_dict = records_.source().state_dict();
  const ComputedRecord& computed = *state_dict.computed(chunk.chunk().record);
  const StridedCopy& copy = patch.copy;
  const int64_t width = element_bytes(computed.dtype);
  const int64_t count = volume(patch.grid.sizes);
  // Each buffer is always asked for whole, so that it is allocated once.
  const auto room_in = [&](Buffer& buffer, int64_t bytes) {
    return buffer.get(std::max(bytes, buffer_bytes())).first(bytes);
  };

  char* const to = out + copy.to_offset * width;
  const bool in_place = count == volume(copy.sizes) && patch.strides_in_grid == copy.to_strides;
  const std::span<char> made =
      in_place ? std::span(to, count * width) : room_in(staged_, count * width);
  const auto read_input = [&](size_t input, const Grid& wanted, char* into) {
    read_entry_(computed.inputs.at(input), wanted, into);
  };
  const Computation& computation = *computed.computation;
  computation.fill(patch.grid, read_input, room_in(scratch_, computation.scratch_bytes(patch.grid)),
                   made.data());

  const View& view = state_dict.own_view(chunk.chunk());
  if (view.conjugate || view.negate) apply_signs(computed.dtype, made, view.conjugate, view.negate);
  if (!in_place) {
    copy_strided(to, copy.to_strides, made.data(), patch.strides_in_grid, copy.sizes, width);
  }
}

}  // namespace shardkit
