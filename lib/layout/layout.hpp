/// Which rank of a job holds which box of each entry: as it is stored, or in a new layout.
#pragma once

#include <span>
#include <vector>

#include "lib/layout/mesh.hpp"
#include "lib/state_dict/findings.hpp"
#include "lib/state_dict/state_dict.hpp"
#include "shardkit/inspect.hpp"
#include "shardkit/plan.hpp"

namespace shardkit {

/// The boxes of one entry, and the rank that holds each.
struct Holding {
  /// A box is listed once for each rank that holds it. None is empty, unless the tensor is.
  BoxList boxes;
  SharedVector<int> ranks;
  /// True if every rank holds the one box. `ranks` then names its writer, or is empty to leave that
  /// open.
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
  /// There is one for each of the state dict's entries.
  std::vector<Holding> holdings;

  /// How many shards FSDP1 cuts flat state into. The outer axes of its mesh only replicate.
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

/// The layout with the boxes and owners of `like`. With `exact` the two state dicts must have the
/// same keys and dtypes too. Throws Error with the first difference.
[[nodiscard]] Layout layout_like(const StateDict& state_dict, const StateDict& like, bool exact);

/// fully_shard shards only parameters, and leaves buffers and all else as they are.
[[nodiscard]] bool fully_shard_may_cut(const Entry& entry);

/// Warns that fully_shard may refuse to shard these tensors so, if there are any.
void warn_of_uneven_splits(std::span<const std::string> keys, Findings& warnings);

/// The dims on which an entry's chunks are cut, ascending.
[[nodiscard]] std::vector<size_t> split_dims(const Entry& entry);

/// "whole", "dim 0 in 4", "dims 0,1 in 2x2".
[[nodiscard]] std::string describe_sharding(const Entry& entry);

/// The state dict's world size, or the highest rank that owns a chunk plus one if that is more.
[[nodiscard]] int ranks_of(const StateDict& state_dict);

/// What each rank stores, replicas included.
[[nodiscard]] std::vector<RankLoad> loads_by_rank(std::span<const Entry> entries, int world_size);

}  // namespace shardkit
