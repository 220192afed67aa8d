/// What each rank writes under a plan, or all the items of one, and what a load then costs.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "cli/console.hpp"
#include "shardkit/plan.hpp"

namespace shardkit::cli {

/// `rank` is the one that the report was made for, if any.
[[nodiscard]] nlohmann::ordered_json plan_json(const Plan& report, std::optional<int> rank);
void print_plan(Console& console, const Plan& report, std::optional<int> rank);

[[nodiscard]] nlohmann::ordered_json actions_json(const std::vector<FileAction>& actions);

/// Prints what becomes of each file, unless all are just written anew.
void print_actions(Console& console, const std::vector<FileAction>& actions);

}  // namespace shardkit::cli
