#pragma once

#include "lib/read/source.hpp"

namespace shardkit {

/// Collective, between two passes that have been settled. Reads what the job has not read of the
/// records that it has read in part, so that their CRCs add up. It reports no damage: a record that
/// fails stays unchecked, for a scan to read whole.
void read_gaps(Source& source);

}  // namespace shardkit
