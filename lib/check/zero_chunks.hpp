/// Noting where the matrices of a state dict are zeros, during a walk that is made anyway. Whether
/// those zeros are a fault is for lib/verdict/zeros.hpp to say.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "lib/check/zeroed_ranges.hpp"
#include "lib/read/walk.hpp"

namespace shardkit {

/// The zeros of a weight or an optimizer's tensor that has at least two dims longer than 1.
struct MatrixZeros {
  const Entry* entry = nullptr;
  bool has_values = false;            ///< Some element is not zero.
  std::vector<uint32_t> zero_chunks;  ///< The chunks that have elements, and only zeros. Ascending.
  /// By chunk, for those that have values too.
  std::vector<std::pair<uint32_t, ZeroedRange>> lost_ranges;
};

class ZeroWatcher {
 public:
  /// Requires read_storage_layouts(source). It watches the matrices among `items`.
  ZeroWatcher(const Source& source, std::span<const WalkItem> items);

  /// Looks at a tile of the walk over those items. Any thread may call it.
  void take(const Tile& tile);

  /// Collective, after the walk. Gives the leader the zeros of every matrix, in the items' order.
  [[nodiscard]] std::vector<MatrixZeros> pool() &&;

 private:
  static constexpr size_t kNotWatched = ~size_t{0};

  void look_for_runs(const Tile& tile, uint32_t chunk);

  const Source& source_;
  std::span<const WalkItem> items_;
  /// The chunks of all matrices are numbered in a row. This has the first number of each item.
  std::vector<size_t> first_chunks_;
  std::vector<std::atomic<bool>> has_values_;
  std::mutex mutex_;
  std::map<size_t, ZeroRuns> runs_;
};

}  // namespace shardkit
