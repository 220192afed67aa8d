/// From a user's layout options to a plan: the steps that `plan`, `reshard` and `convert` share.
#pragma once

#include <functional>
#include <optional>

#include "lib/layout/save_plan.hpp"

namespace shardkit {

/// Opens whatever file or checkpoint the options name.
[[nodiscard]] Layout resolve_layout(const StateDict& state_dict, const LayoutOptions& options,
                                    const Runtime& runtime, Findings& warnings);

/// The plan for a format that takes any layout. Quantized tensors, and those that `is_foreign`,
/// keep their chunks. Warns of them, and of what will still block a resume.
[[nodiscard]] SavePlan plan_save(
    const StateDict& state_dict, const Layout& layout, const LayoutOptions& options,
    Findings& warnings,
    const std::function<bool(const Entry&)>& is_foreign = [](const Entry&) { return false; });

}  // namespace shardkit
