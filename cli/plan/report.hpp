/// What each rank writes under a plan, or all the items of one, and what a load then costs.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "cli/console.hpp"
#include "shardkit/plan_report.hpp"

namespace shardkit::cli {

/// `rank` is the one that the report was made for, if any.
[[nodiscard]] nlohmann::ordered_json plan_json(const PlanReport& report, std::optional<int> rank);
void print_plan(Console& console, const PlanReport& report, std::optional<int> rank);

}  // namespace shardkit::cli
