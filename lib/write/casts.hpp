/// What --dtype means for a write as a whole: the lines of the plan for what it spares, its losses,
/// and the configs that name the weights' dtype.
#pragma once

#include <span>

#include "lib/write/write_plan.hpp"

namespace shardkit {

/// The step's configs of models, which tell what a model keeps in float32.
[[nodiscard]] std::vector<DataFile> find_model_configs(const Inventory& step);

/// Lists what the cast spares in each part, and adds `narrowed-state` where it spares nothing or
/// everything. It adds `unused-flag` if the cast can reach no entry at all.
void plan_casts(WritePlan& plan);

/// For a file of the step that is to be copied: its new content, if it is the config of weights
/// that are cast and names another dtype. Null for any other file.
[[nodiscard]] std::shared_ptr<const Readable> config_after_cast(const WritePlan& plan,
                                                                const StepFile& file);

/// Makes a long copy end at its first `overflow`, unless that is allowed. Requires plan_bytes().
void stop_early_on_overflow(PartPlan& part);

/// Collective. Adds `overflow` and `underflow` on the leader, once the part has been copied.
/// `losses` are by item of its copy plan.
void warn_of_cast_losses(PartPlan& part, std::span<const CastLosses> losses);

}  // namespace shardkit
