/// What a write proves of the parts that it reads, beyond their CRCs: that their files are of one
/// save, and that master weights which a reader has placed are in the right places.
#pragma once

#include <functional>

#include "lib/write/write_plan.hpp"

namespace shardkit {

/// Collective. Compares samples of the master weights, so that most faults show before the copy.
/// Throws DamagedError, and adds warnings and losses to the plan.
void check_sources(WritePlan& plan);

/// Collective. Runs the copy of a part, and compares all its placed master weights on the way.
void proving_masters(WritePlan& plan, PartPlan& part, const std::function<void()>& copy);

}  // namespace shardkit
