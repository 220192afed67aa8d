/// From a user's layout options to a plan: the steps that `plan`, `reshard` and `convert` share.
#pragma once

#include <functional>
#include <optional>

#include "lib/plan/save_plan.hpp"

namespace shardkit {

[[nodiscard]] bool names_a_layout(const LayoutOptions& options);

/// Opens whatever file or checkpoint the options name.
[[nodiscard]] Layout resolve_layout(const Checkpoint& checkpoint, const LayoutOptions& options,
                                    const Runtime& runtime, Findings& warnings);

/// The plan for writing DCP. Quantized tensors, and those that `is_foreign`, keep their chunks.
/// Warns of them, and of what will still block a resume.
[[nodiscard]] SavePlan plan_for_dcp(
    const Checkpoint& checkpoint, Layout layout, const LayoutOptions& options, Findings& warnings,
    const std::function<bool(const Entry&)>& is_foreign = [](const Entry&) { return false; });

/// The bytes that dcp.load asks for, over all ranks, to load into a layout.
struct LoadCost {
  std::optional<int64_t> now;  ///< Nothing unless the checkpoint is DCP that PyTorch can load so.
  int64_t after = 0;           ///< From the uncompressed checkpoint that the plan describes.
  /// Whether resharding spares any rank the reading of elements that it does not need.
  bool gains = true;
};

[[nodiscard]] LoadCost estimate_load(const Checkpoint& checkpoint, const Layout& layout,
                                     const SavePlan& plan);

}  // namespace shardkit
