/// The pass that brings every element of some tensors through memory once, on several threads.
/// Copying, digests, statistics and comparing are all this pass with another consumer.
#pragma once

#include <functional>
#include <span>

#include "lib/base/crc.hpp"
#include "lib/read/source.hpp"

namespace shardkit {

struct WalkItem {
  /// A tensor whose chunks tile it. Unless it is read in order, the walk requires
  /// read_storage_layouts(source).
  const Entry* entry = nullptr;
  /// The boxes that the consumer cuts tiles into, if it does. Tiles grow with their number.
  const BoxList* targets = nullptr;
  /// The consumer's element size, if that is larger than the entry's.
  int64_t widest_element_bytes = 0;
  /// True if one thread must get all of the tensor's tiles, in row-major order.
  bool in_order = false;
  /// The strides of a second tensor, if the consumer reads each tile's box from it and it is
  /// transposed.
  Dims other_strides;
  /// The part to read, if not all.
  std::optional<Box> region;
  /// True if the targets are the entry's own chunks, in any order. No tile then crosses two.
  bool is_by_target = false;
};

/// A box of one item.
struct Region {
  size_t item = 0;
  Box box;
};

struct Tile {
  size_t item = 0;
  /// Tiles of one task come to one worker, one after another. Tasks are numbered in order.
  size_t task = 0;
  BoxView box;
  std::string_view elements;  ///< Stored row by row, and valid until the worker's next flush.
  KnownCrcs& crcs;
};

/// Each function is called with a worker's number, below Budget::workers, from that worker's
/// thread.
struct TileConsumer {
  std::function<void(int worker, const Tile&)> take;
  /// Optional: called with the regions of the next few tiles, before any of them is taken.
  std::function<void(int worker, std::span<const Region>)> announce;
  std::function<void(int worker)> flush;        ///< Optional: called before tiles are overwritten.
  std::function<void(int worker)> finish_task;  ///< Optional.
  /// True if threads should work far apart, since neighbouring tasks would wait for the lock of one
  /// file.
  bool spreads_threads = false;
};

/// Gives the source larger buffers, and fewer threads, if some of the items are transposed and must
/// come in order. Call this after read_storage_layouts() and before any reading, for a consumer
/// that holds no buffers of its own.
void make_room_for_bands(Source& source, std::span<const WalkItem> items);

/// Hands this team member's share of the tiles to `consumer`. Throws DamagedError on the damage
/// that its reads reveal; only verify_rest() tells that there is no other.
void walk_tensors(Source& source, std::span<const WalkItem> items, const TileConsumer& consumer,
                  ProgressMeter& progress);

/// Shares the walk out among `team` instead of the runtime's team.
void walk_tensors(Source& source, std::span<const WalkItem> items, const TileConsumer& consumer,
                  ProgressMeter& progress, const Team& team);

/// The bytes that walk_tensors() will report to its meter.
[[nodiscard]] int64_t walk_bytes(const Source& source, std::span<const WalkItem> items);

}  // namespace shardkit
