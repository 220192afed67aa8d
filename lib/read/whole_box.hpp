/// Reading one box into one buffer, with all the threads of a budget.
#pragma once

#include "lib/read/source.hpp"

namespace shardkit {

/// Whether the threads can share the entry's bands. A compressed or deflated record can be read
/// only from its start, and a transposed one wants taller bands than a thread's. The latter is seen
/// only after read_storage_layouts().
[[nodiscard]] bool can_share_bands(const Source& source, const Entry& entry);

/// Fills `out` with the elements of `box`, row by row. Requires can_share_bands().
void read_whole_box(Source& source, const Entry& entry, BoxView box, char* out,
                    ProgressMeter& progress);

}  // namespace shardkit
