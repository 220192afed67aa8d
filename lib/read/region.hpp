#pragma once

#include <functional>

#include "lib/model/checkpoint.hpp"
#include "lib/support/runtime.hpp"

namespace shardkit {

/// A checkpoint like `checkpoint`, but with only `entry`, so that checks touch nothing else.
/// Throws DamagedError if the index has an error that concerns the entry.
[[nodiscard]] Checkpoint isolate(const Checkpoint& checkpoint, const Entry& entry);

/// Gives `take` the elements of `box`, in row-major order, a band at a time and all from this
/// thread. It reads only what the box needs, so it checks the CRCs of only those records that lie
/// in it whole; if the box is the whole tensor, that is all of them.
void read_region(const Checkpoint& checkpoint, const Entry& entry, const Box& box,
                 const Runtime& runtime,
                 const std::function<void(std::string_view elements)>& take);

}  // namespace shardkit
