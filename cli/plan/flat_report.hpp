/// Which part of which parameter each FSDP1 rank holds.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>

#include "cli/console.hpp"
#include "shardkit/plan.hpp"

namespace shardkit::cli {

void print_flat_shards(Console& console, std::span<const FlatUnitShards> units, int world_size);

[[nodiscard]] nlohmann::ordered_json flat_shards_json(std::span<const FlatUnitShards> units);

}  // namespace shardkit::cli
