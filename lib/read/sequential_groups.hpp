/// Which items of a walk one thread must read, so that no sequential record is unpacked twice.
#pragma once

#include <span>
#include <vector>

#include "lib/read/walk.hpp"

namespace shardkit {

/// Groups the positions of the items that need a sequential record, by themselves or as an input.
/// No two groups need the same one, and a group is in the order in which its items' data starts.
[[nodiscard]] std::vector<std::vector<size_t>> group_by_sequential_records(
    const StateDict& state_dict, std::span<const WalkItem> items);

}  // namespace shardkit
