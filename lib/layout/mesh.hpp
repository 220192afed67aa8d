/// DTensor's way of saying which rank holds what: a mesh, and a placement for each of its axes.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "lib/geometry/box.hpp"

namespace shardkit {

struct Interval {
  int64_t begin = 0;
  int64_t size = 0;

  friend bool operator==(const Interval&, const Interval&) = default;
};

/// The `index`th of the `count` intervals that torch.chunk makes of `length` elements. Each has
/// ceil(length / count), so the last ones may be short or empty; an empty one begins at `length`.
[[nodiscard]] Interval torch_chunk(int64_t length, int64_t count, int64_t index);

struct Placement {
  /// The dim to shard, or nothing to replicate. A negative dim counts from the last.
  std::optional<int64_t> dim;
  /// Above 1, the placement is a StridedShard: the dim is cut into this many intervals, and each is
  /// sharded.
  int64_t split_factor = 1;

  friend bool operator==(const Placement&, const Placement&) = default;
};

/// Accepts any letter case and spacing, and PyTorch's own spellings. Throws Fault.
[[nodiscard]] Placement parse_placement(std::string_view text);
[[nodiscard]] std::string to_string(const Placement& placement);

/// The same placements with dims from 0 up. Throws Fault if a tensor of `ndim` lacks one.
[[nodiscard]] std::vector<Placement> normalize(std::span<const Placement> placements, size_t ndim);

/// The dim that normalized placements shard, if there is just one.
[[nodiscard]] std::optional<size_t> only_sharded_dim(std::span<const Placement> placements);

struct Mesh {
  Shape sizes;  ///< The axes, outermost first; ranks are numbered row by row.
  std::vector<std::string> names;

  [[nodiscard]] int world_size() const { return static_cast<int>(volume(sizes)); }
  [[nodiscard]] Shape coordinate_of(int rank) const { return position_in(whole_box(sizes), rank); }
};

/// The boxes that the rank at `coordinate` holds. There are several where a strided shard is not
/// contiguous. A rank that holds nothing gets one empty box, as in PyTorch.
/// `placements` are normalized.
[[nodiscard]] std::vector<Box> boxes_at(Dims shape, Dims mesh_sizes,
                                        std::span<const Placement> placements, Dims coordinate);

/// Whether fully_shard would refuse to shard mesh axis `axis` so: it takes an uneven split only on
/// dim 0. It judges the shape that the later axes, those of tensor parallelism, leave to a rank.
[[nodiscard]] bool fully_shard_refuses(Dims shape, Dims mesh_sizes,
                                       std::span<const Placement> placements, size_t axis);

}  // namespace shardkit
