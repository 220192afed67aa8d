/// Printing a plan, as text or JSON. The writers print its file actions too.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>

#include "cli/console.hpp"
#include "shardkit/plan.hpp"

namespace shardkit::cli {

// These two show what each rank writes and what a load then costs. If the plan was made for one
// `rank`, they list that rank's items.
[[nodiscard]] nlohmann::ordered_json plan_json(const Plan& report, std::optional<int> rank);
void print_plan(Console& console, const Plan& report, std::optional<int> rank);

[[nodiscard]] nlohmann::ordered_json actions_json(const std::vector<FileAction>& actions);

/// Prints what becomes of each file, unless all are just written anew.
void print_actions(Console& console, const std::vector<FileAction>& actions);

[[nodiscard]] nlohmann::ordered_json key_actions_json(const std::vector<KeyAction>& actions);
void print_key_actions(Console& console, const std::vector<KeyAction>& actions);

// These two show which elements of which parameter each FSDP1 rank holds.
void print_flat_shards(Console& console, std::span<const FlatUnitShards> units, int world_size);

[[nodiscard]] nlohmann::ordered_json flat_shards_json(std::span<const FlatUnitShards> units);

}  // namespace shardkit::cli
