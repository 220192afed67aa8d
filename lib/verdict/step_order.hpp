/// Putting checkpoints that the user has listed in the order of their steps. A shell sorts
/// "step-1000" before "step-500".
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "lib/inventory/checkpoint.hpp"

namespace shardkit {

/// Returns the positions of `checkpoints` in a new order, in which the steps of each run are oldest
/// first. They take the places that the steps of that run had, and all others keep their own.
[[nodiscard]] std::vector<size_t> in_step_order(
    std::span<const std::shared_ptr<const Checkpoint>> checkpoints, const Runtime& runtime);

}  // namespace shardkit
