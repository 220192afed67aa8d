/// Which rank of a job holds which box of each entry.
#pragma once

#include <vector>

#include "lib/layout/mesh.hpp"
#include "lib/state_dict/findings.hpp"
#include "lib/state_dict/state_dict.hpp"
#include "shardkit/plan.hpp"

namespace shardkit {

struct Holding {
  /// A box is listed once for each rank that holds it. None is empty, unless the tensor is.
  BoxList boxes;
  std::vector<int> ranks;
  /// Every rank holds the one box. `ranks` then names its writer, or is empty to leave that open.
  bool everywhere = false;
  /// The normalized placements that gave the boxes, if they come from a layout file's rule.
  std::vector<Placement> placements;

  void add(BoxView box, int rank) {
    boxes.push_back(box);
    ranks.push_back(rank);
  }
};

struct Layout {
  int world_size = 1;
  /// Set if the layout comes from a layout file, or from --mesh.
  std::optional<Mesh> mesh;
  /// One for each of the checkpoint's entries.
  std::vector<Holding> holdings;

  /// The pieces that FSDP1 cuts flat state into. The outer axes of its mesh only replicate.
  [[nodiscard]] int flat_shards() const {
    return mesh ? static_cast<int>(mesh->sizes.back()) : world_size;
  }
};

/// The whole entry, on every rank.
[[nodiscard]] Holding hold_everywhere(const EntryInfo& entry);

/// The entry's own non-empty chunks, each on its rank modulo `world_size`.
[[nodiscard]] Holding hold_as_stored(const Entry& entry, int world_size);

[[nodiscard]] Layout layout_as_stored(const StateDict& state_dict);

/// The layout of --world-size, with or without --shard-dim.
[[nodiscard]] Layout layout_for_world_size(const StateDict& state_dict,
                                           const LayoutOptions& options, Findings& warnings);

/// The boxes and owners of `model`. With `exact` the two must have the same keys and dtypes too.
/// Throws Error with the first difference.
[[nodiscard]] Layout layout_like(const StateDict& state_dict, const StateDict& model, bool exact);

/// Warns that fully_shard would refuse to shard these tensors so, if there are any.
void warn_of_uneven_splits(std::span<const std::string> keys, Findings& warnings);

}  // namespace shardkit
