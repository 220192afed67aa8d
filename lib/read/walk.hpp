/// The pass that brings every element of some tensors through memory once, on several threads.
/// Copying, digests, statistics and comparing are all this pass with another consumer.
#pragma once

#include <functional>
#include <span>

#include "lib/read/known_crcs.hpp"
#include "lib/read/source.hpp"

namespace shardkit {

struct WalkItem {
  /// A tensor whose chunks tile it. Unless it is read in order, the source has learnt its form.
  const Entry* entry = nullptr;
  /// The boxes that the consumer cuts tiles into, if it does. Tiles grow with their number.
  const BoxList* targets = nullptr;
  /// The consumer's element size, if that is larger than the entry's.
  int64_t widest_element_bytes = 0;
  /// One thread is to get all of its tiles, in row-major order.
  bool in_order = false;
  /// If the consumer reads each tile's box from a transposed tensor: the strides of that.
  Dims other_strides;
  /// The part to read, if not all.
  std::optional<Box> region;
};

struct Tile {
  size_t item = 0;
  /// Tiles of one task come to one worker, one after another. Tasks are numbered in order.
  size_t task = 0;
  BoxView box;
  std::string_view elements;  ///< Row by row; valid until the worker's next flush.
  KnownCrcs& crcs;
};

/// Each function is called with a worker's number, below Budget::workers, from that worker's
/// thread.
struct TileConsumer {
  std::function<void(int worker, const Tile&)> take;
  std::function<void(int worker)> flush;        ///< Optional: called before tiles are overwritten.
  std::function<void(int worker)> finish_task;  ///< Optional.
  /// Threads are to work far apart, since neighbouring tasks would wait for the lock of one file.
  bool spreads_threads = false;
};

/// Gives a source that knows its forms larger buffers, and fewer threads, if some of the items are
/// transposed and must come in order. Call it before any reading, for a consumer that holds no
/// buffers of its own.
void make_room_for_bands(Source& source, std::span<const WalkItem> items);

/// Does this team member's share. Throws DamagedError on the damage that its reads reveal; only
/// verify_rest() tells that there is no other.
void walk_tensors(Source& source, std::span<const WalkItem> items, const TileConsumer& consumer,
                  ProgressMeter& progress);

/// The same, shared out among another team than the runtime's.
void walk_tensors(Source& source, std::span<const WalkItem> items, const TileConsumer& consumer,
                  ProgressMeter& progress, const Team& team);

/// What walk_tensors() will report to its meter.
[[nodiscard]] int64_t walk_bytes(const Source& source, std::span<const WalkItem> items);

}  // namespace shardkit
