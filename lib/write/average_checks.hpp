/// What an average must know before it is written: that its sources fit one another, and that no
/// weights come from the last of them alone.
#pragma once

#include "lib/write/write_plan.hpp"

namespace shardkit {

/// Throws Error unless the earlier sources' weights have a mean with `last`, element by element.
void require_averageable(std::span<const WeightedSource> earlier, const StateDict& last);

/// Lists the keys that an average takes from its last source, and adds `unaveraged` for weights
/// that it would take from there. It does nothing for another job. Requires plan_files().
void plan_unaveraged(WritePlan& plan);

}  // namespace shardkit
