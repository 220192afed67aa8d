/// The item `optimizer` of the common state. Under `fully_reshardable` it holds each optimizer's
/// groups, with their steps and rates, and its loss scale.
#pragma once

#include <optional>

#include "formats/megatron/buckets.hpp"
#include "formats/megatron/common_state.hpp"
#include "shardkit/plan.hpp"

namespace shardkit::megatron {

constexpr std::string_view kInBuckets = "dp_reshardable";
constexpr std::string_view kByParameter = "fully_reshardable";

/// The form that Megatron will look for the optimizer in. It is empty if the state does not say.
[[nodiscard]] std::string_view stated_form(const CommonState& common);

/// Moves into the common state what the ranks saved beside their buckets. Returns the step that
/// each rank is at. Throws Error if an object cannot be read or is not understood.
[[nodiscard]] std::vector<CounterCopy> gather_groups(CommonState& common, const StateDict& stored,
                                                     std::span<const Optimizer> optimizers,
                                                     int threads);

/// Makes the common state of `fully_sharded_model_space` that of `fully_reshardable`.
void upgrade_groups(CommonState& common);

[[nodiscard]] Experts experts_of(const CommonState& common);

/// Gives the experts an optimizer of their own, or takes it away.
void regroup(CommonState& common, Experts experts);

}  // namespace shardkit::megatron
