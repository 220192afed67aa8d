/// Plan caching: between two saves, only the plans that changed need to travel.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "lib/layout/save_plan.hpp"

namespace shardkit {

/// By rank: its new plan, or nothing if the cached one still holds.
using PlanDelta = std::vector<std::optional<RankPlan>>;

/// Heeds order and hints as PyTorch does, and dtypes, which PyTorch does not.
[[nodiscard]] bool same_plan(const RankPlan& a, const RankPlan& b);

/// Has an element for each rank of `current`.
[[nodiscard]] PlanDelta make_delta(std::span<const RankPlan> cached,
                                   std::span<const RankPlan> current);

/// Has a plan for each rank of `delta`. Throws Error if one is neither there nor in the cache.
[[nodiscard]] std::vector<RankPlan> merge_delta(std::span<const RankPlan> cached,
                                                const PlanDelta& delta);

}  // namespace shardkit
