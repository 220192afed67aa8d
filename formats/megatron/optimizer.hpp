/// Megatron's distributed optimizer, which it saves among the entries of a DCP folder.
///
/// By default (`dp_reshardable`) it saves flat buckets, which name no parameter and fit only the
/// model parallelism that saved them. shardkit reads those as the form that fits any
/// (`fully_reshardable`), so no job and no writer needs to know of buckets.
#pragma once

#include <optional>

#include "lib/format/format.hpp"

namespace shardkit::megatron {

/// Call it once the latest origin has its entries and its parser. If it has buckets that can all be
/// placed, each parameter's state takes their place. Otherwise a finding says why they stay.
void read_optimizer(StateDictBuilder& builder, int threads);

/// As Format::fit_optimizer().
[[nodiscard]] std::optional<FittedOptimizer> fit_optimizer(const StateDict& stored,
                                                           const OptimizerOptions& options);

/// As Format::find_optimizer_misfit().
[[nodiscard]] std::optional<std::string> find_optimizer_misfit(const StateDict& stored,
                                                               const StateDict& reference);

}  // namespace shardkit::megatron
