/// Looking for NaN and infinity: in plain tensors, and in the tensors that objects and foreign
/// tensors are made of.
#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <set>

#include "lib/read/source.hpp"

namespace shardkit {

struct NonFinite {
  int64_t nans = 0;
  int64_t infinities = 0;
  /// The row-major position of the first NaN or infinity.
  int64_t first = std::numeric_limits<int64_t>::max();

  [[nodiscard]] bool any() const { return nans + infinities > 0; }

  void merge(const NonFinite& other) {
    nans += other.nans;
    infinities += other.infinities;
    first = std::min(first, other.first);
  }
};

/// The counts of the plain tensors that hold NaN or infinity. Only the leader has them.
using NonFiniteCounts = std::map<const Entry*, NonFinite>;

/// Collective. Counts NaN and infinity before the scan, so that these reads also check the CRCs and
/// the scan has only the rest to read. If it meets damage, it returns nothing and marks every
/// record as unchecked again.
/// Entries in `skipped` are passed over; the others have sound boxes and readable records.
[[nodiscard]] std::optional<NonFiniteCounts> count_before_scan(
    Source& source, const std::set<const Entry*>& skipped);

/// Collective. Gives the leader a `non-finite` finding for each tensor that holds NaN or infinity,
/// and for each object that holds such a tensor. It reads the tensors unless they are `counted`.
/// Entries in `skipped` are passed over; the others have passed check_index() and a scan.
void check_finite(Source& source, const std::set<const Entry*>& skipped,
                  std::optional<NonFiniteCounts> counted, Findings& findings);

}  // namespace shardkit
