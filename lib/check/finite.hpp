/// Looking for NaN and infinity: in plain tensors, and in the tensors that objects and foreign
/// tensors are made of. The same pass notes where the matrices are zeros.
#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <set>

#include "lib/check/zero_chunks.hpp"
#include "lib/read/source.hpp"

namespace shardkit {

struct NonFinite {
  int64_t nans = 0;
  int64_t infinities = 0;
  /// The row-major position of the first NaN or infinity.
  int64_t first = std::numeric_limits<int64_t>::max();
  /// False if each of them may lie in padding.
  bool is_in_values = false;

  [[nodiscard]] bool any() const { return nans + infinities > 0; }

  void merge(const NonFinite& other) {
    nans += other.nans;
    infinities += other.infinities;
    first = std::min(first, other.first);
    is_in_values = is_in_values || other.is_in_values;
  }
};

/// What a pass over the plain tensors has seen. Only the leader has it.
struct ValueCounts {
  std::map<const Entry*, NonFinite> non_finite;  ///< Only the tensors that hold NaN or infinity.
  std::vector<MatrixZeros> zeros;
};

/// Collective. Counts NaN and infinity before the scan, so that these reads also check the CRCs and
/// the scan has only the rest to read. If it meets damage, it returns nothing and marks every
/// record as unchecked again.
/// Entries in `skipped` are passed over; the others have sound boxes and readable records.
[[nodiscard]] std::optional<ValueCounts> count_before_scan(Source& source,
                                                           const std::set<const Entry*>& skipped);

/// Collective. Gives the leader a `non-finite` finding for each tensor that holds NaN or infinity,
/// and for each object that holds such a tensor. It reads the tensors unless they are `counted`.
/// Entries in `skipped` are passed over; the others have passed check_index() and a scan.
/// Returns the zeros that it has seen, to the leader.
[[nodiscard]] std::vector<MatrixZeros> check_finite(Source& source,
                                                    const std::set<const Entry*>& skipped,
                                                    std::optional<ValueCounts> counted,
                                                    Findings& findings);

}  // namespace shardkit
