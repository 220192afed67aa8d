/// Counting the NaN and infinities of plain tensors.
#pragma once

#include <algorithm>
#include <limits>

#include "lib/read/walk.hpp"

namespace shardkit {

struct NonFinite {
  int64_t nans = 0;
  int64_t infinities = 0;
  /// The row-major position of the first of them.
  int64_t first = std::numeric_limits<int64_t>::max();

  [[nodiscard]] bool any() const { return nans + infinities > 0; }

  void merge(const NonFinite& other) {
    nans += other.nans;
    infinities += other.infinities;
    first = std::min(first, other.first);
  }
};

/// By item: what this team member's share of it holds. Throws DamagedError.
[[nodiscard]] std::vector<NonFinite> count_non_finite(Source& source,
                                                      std::span<const WalkItem> items);

/// "2 NaN and 0 Inf, the first at [1, 0]"
[[nodiscard]] std::string describe_non_finite(const Entry& entry, const NonFinite& found);

}  // namespace shardkit
