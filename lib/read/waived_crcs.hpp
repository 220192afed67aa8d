/// The CRCs that a read of one tensor leaves unchecked. A job that writes checks them all, and uses
/// none of this.
#pragma once

#include <optional>

#include "lib/read/source.hpp"

namespace shardkit {

/// Call this after a walk of the whole of `entry`. It waives the large records that hold so much
/// besides it that to check them would cost far more than the walk did.
void waive_costly_records(Source& source, const Entry& entry);

/// Call this after a walk of `box`. It waives every unchecked record but the small ones that the
/// walk read from, and returns whether there are any of those.
[[nodiscard]] bool waive_all_but_small_records(Source& source, const Entry& entry, BoxView box);

/// An `unchecked` warning, if `box` has elements from records whose CRCs have not been checked.
[[nodiscard]] std::optional<Finding> unchecked_warning(const Source& source, const Entry& entry,
                                                       BoxView box);

}  // namespace shardkit
