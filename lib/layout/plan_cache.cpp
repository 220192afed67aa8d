#include "lib/layout/plan_cache.hpp"

#include <algorithm>

namespace shardkit {

bool same_plan(const RankPlan& a, const RankPlan& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const WriteItem& x, const WriteItem& y) {
                      return x.type == y.type && x.hint == y.hint && same_box(x.box, y.box) &&
                             *x.entry == *y.entry;
                    });
}

PlanDelta make_delta(std::span<const RankPlan> cached, std::span<const RankPlan> current) {
  PlanDelta delta(current.size());
  for (size_t rank = 0; rank < current.size(); ++rank) {
    if (rank >= cached.size() || !same_plan(cached[rank], current[rank])) {
      delta[rank] = current[rank];
    }
  }
  return delta;
}

std::vector<RankPlan> merge_delta(std::span<const RankPlan> cached, const PlanDelta& delta) {
  std::vector<RankPlan> merged;
  for (size_t rank = 0; rank < delta.size(); ++rank) {
    const std::optional<RankPlan>& change = delta[rank];
    if (!change && rank >= cached.size()) throw_cannot_run("rank {} has no cached plan", rank);
    merged.push_back(change ? *change : cached[rank]);
  }
  return merged;
}

}  // namespace shardkit
