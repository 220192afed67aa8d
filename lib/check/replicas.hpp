#pragma once

#include <set>

#include "lib/read/source.hpp"

namespace shardkit {

/// Collective. Compares each replica with the copy that is used, and gives a `replica-mismatch` of
/// `severity` for each entry in which they differ. Entries in `skipped` are passed over; the others
/// have passed check_index(). Throws DamagedError.
[[nodiscard]] Findings compare_replicas(Source& source, Severity severity,
                                        const std::set<const Entry*>& skipped = {});

}  // namespace shardkit
