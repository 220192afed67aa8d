/// What a step lacks, as the steps just before it in its run show.
#pragma once

#include <optional>
#include <span>

#include "lib/inventory/inventory.hpp"

namespace shardkit {

/// What is kept of a step that is sound by itself, to hold the later ones to.
struct KnownStep {
  Inventory inventory;
  bool has_floating_weights = false;
  bool has_optimizer = false;
  bool has_rank_hole = false;
};

struct Lack {
  Finding finding;
  /// True if a job that has changed, or a file that no job needs, would explain it just as well.
  bool is_in_doubt = false;
};

/// What keeps the job from resuming from `step`. `earlier` has the nearest step first. Training
/// state and end markers are needed if any of those steps has them. People export into steps, so
/// weights and configs are needed only if the nearest two have them.
[[nodiscard]] std::optional<Lack> find_lack(const KnownStep& step,
                                            std::span<const KnownStep* const> earlier);

/// The index of the earlier step that may take the place of one that `step` has lost, as a path.
/// It can only fit if the data files have the same names and sizes.
[[nodiscard]] std::optional<std::string> find_index_that_may_fit(const Inventory& step,
                                                                 const std::string& lost_index,
                                                                 const Inventory& earlier);

}  // namespace shardkit
