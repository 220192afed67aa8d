#pragma once

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// How a pass over a checkpoint divides Resources among its threads. Sizes are for one thread.
struct Budget {
  int workers = 1;
  /// The number that tasks are cut for, which may be larger.
  int planned_workers = 1;
  /// The most that any one buffer may hold.
  int64_t band_bytes = 0;
  /// The usual size of a band: one that stays in the cache, or that hides a remote store's delay.
  int64_t tile_bytes = 0;
  /// Below this, a read or write costs more as a request than for its bytes.
  int64_t request_bytes = 0;
  /// For open zstd streams and decompressed records.
  int64_t stream_bytes = 0;
};

/// What one thread needs to read the checkpoint.
[[nodiscard]] int64_t least_memory(const StateDict& state_dict);

/// Throws if the memory is too little for even one thread.
[[nodiscard]] Budget make_budget(const StateDict& state_dict, const Runtime& runtime);

/// The same, with tasks and tiles that do not depend on the number of threads. It is for a job
/// whose sums are rounded tile by tile.
[[nodiscard]] Budget make_steady_budget(const StateDict& state_dict, const Runtime& runtime);

/// `budget` with bands as near to `wanted_bytes` as the memory allows, for a pass that holds no
/// other buffer of that size. It may have fewer workers, but its bands do not depend on their
/// number.
[[nodiscard]] Budget with_larger_bands(Budget budget, int64_t wanted_bytes,
                                       const StateDict& state_dict, const Resources& resources);

}  // namespace shardkit
