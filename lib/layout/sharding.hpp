/// How the stored chunks are spread over dims and ranks.
#pragma once

#include <span>

#include "lib/state_dict/state_dict.hpp"
#include "shardkit/inspect.hpp"

namespace shardkit {

/// The dims on which an entry's chunks are cut, ascending.
[[nodiscard]] std::vector<size_t> split_dims(const Entry& entry);

/// "whole", "dim 0 in 4", "dims 0,1 in 2x2".
[[nodiscard]] std::string describe_sharding(const Entry& entry);

/// The checkpoint's world size, or the highest rank that owns a chunk plus one if that is more.
[[nodiscard]] int ranks_of(const StateDict& state_dict);

/// What each rank stores, replicas included.
[[nodiscard]] std::vector<RankLoad> loads_by_rank(std::span<const Entry> entries, int world_size);

}  // namespace shardkit
