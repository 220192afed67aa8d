/// How a walk's work is cut into tasks and tiles.
///
/// A tile is a band of rows that fits the cache. It is contiguous in every row-major chunk that it
/// crosses, so it serves a change of the sharded dim too. Bands grow with the number of chunks side
/// by side, and transposed sources get square blocks. Tasks take the target files by turns, since
/// the kernel lets one thread write a file at a time.
#pragma once

#include <span>
#include <vector>

#include "lib/read/walk.hpp"

namespace shardkit {

/// How one item is cut. Sizes in bytes count each element as `width` bytes.
struct Cutting {
  /// The larger of the stored element size and the consumer's.
  int64_t width = 1;
  int64_t tile_bytes = 0;
  /// Tiles that are smaller than this wait for others, to share their reads and writes.
  int64_t batch_bytes = 0;
  /// Whether the tensor is stored with its dims in another order, as `source_strides` then say.
  bool transposed = false;
  Dims source_strides;
};

/// The regions of a walk, grouped into tasks of about equal size.
struct Schedule {
  std::vector<Cutting> cuttings;  ///< One for each item.
  std::vector<Region> regions;
  std::vector<size_t> task_ends;  ///< For each task, the position after its last region.
  std::vector<int64_t> task_bytes;
};

[[nodiscard]] Schedule make_schedule(const Source& source, std::span<const WalkItem> items,
                                     const Team& team);

/// The size of band that suits an item which is read in order, or 0 if any size does.
[[nodiscard]] int64_t wanted_band_bytes(const Source& source, const WalkItem& item);

/// The bytes of the items' regions.
[[nodiscard]] int64_t total_bytes(std::span<const WalkItem> items);

}  // namespace shardkit
