#pragma once

#include <set>

#include "lib/read/source.hpp"

namespace shardkit {

/// Collective. Compares each replica with the copy that is used, and gives a `replica-mismatch` for
/// each entry in which they differ. That is an error for a parameter or its state, and else a
/// warning. Entries in `skipped` are passed over; the others have passed check_index(). Throws
/// DamagedError.
[[nodiscard]] Findings compare_replicas(Source& source, const std::set<const Entry*>& skipped = {});

/// As compare_replicas(), but lists every mismatch, where Findings list only the first of them.
[[nodiscard]] std::vector<Finding> list_replica_mismatches(
    Source& source, const std::set<const Entry*>& skipped = {});

}  // namespace shardkit
