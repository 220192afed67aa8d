#pragma once

#include <set>

#include "lib/read/source.hpp"

namespace shardkit {

/// Collective. Gives the leader a `non-finite` finding for each tensor that holds NaN or infinity,
/// and for each object that holds such a tensor.
/// Entries in `skipped` are passed over; the others have passed check_index() and a scan.
void check_finite(Source& source, const std::set<const Entry*>& skipped, Findings& findings);

}  // namespace shardkit
