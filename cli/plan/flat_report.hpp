/// Which part of which parameter each FSDP1 rank holds; for one rank, or for all.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "cli/console.hpp"
#include "lib/layout/flat_params.hpp"

namespace shardkit::cli {

void print_flat_shards(Console& console, std::span<const FlatUnit> units, int world_size,
                       std::optional<int> only_rank);

[[nodiscard]] nlohmann::ordered_json flat_shards_json(std::span<const FlatUnit> units,
                                                      int world_size, std::optional<int> only_rank);

}  // namespace shardkit::cli
