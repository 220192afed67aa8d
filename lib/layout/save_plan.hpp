/// Save plans, in the steps of PyTorch's planner: each rank's write items, their de-duplication,
/// and the global plan.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "lib/layout/layout.hpp"

namespace shardkit {

enum class ItemType : std::uint8_t { shard, tensor, bytes };

/// One box that a rank will write. The item only points to its entry and its box.
struct WriteItem {
  const EntryInfo* entry = nullptr;
  BoxView box;
  ItemType type = ItemType::shard;
  /// True if this stands for the same item in every rank's plan. Listing it for each rank of a
  /// large job would take too much memory.
  bool everywhere = false;
  /// True if no other item has its key and offsets, which spares looking for one.
  bool is_unique = false;
  /// The entry's position in a list that all ranks share, if there is such a list. It spares a
  /// search by key.
  uint32_t entry_position = kNone;
  /// The chunk's position in the global plan's list, once there is one.
  int hint = -1;
};

using RankPlan = std::vector<WriteItem>;

/// A state dict's index before anything is written: each entry's boxes and their owners.
struct SavePlan {
  int world_size = 1;
  std::vector<Entry> entries;
};

enum class Balance : std::uint8_t {
  lowest_rank,
  /// PyTorch's rule: in order of first appearance, each item weighing as much as its whole tensor.
  as_pytorch,
  /// Shared items go last, each to the rank with the fewest bytes.
  by_bytes,
};

/// Leaves each item with one rank; ties go to the lowest. As in PyTorch an item is known by its key
/// and offsets, but an empty one never displaces another, and two that differ in size throw Error.
/// `loads` has, for each rank, the weight of what it writes besides; it may be empty.
void deduplicate(std::vector<RankPlan>& plans, Balance balance, std::vector<double> loads = {});

/// Sets the items' hints and lists their chunks, in rank order. Throws Error if the ranks disagree
/// on an entry's dtype or shape, or if one that is not sharded comes twice. `known` are the entries
/// that the items' `entry_position` counts in; they come first in the result.
[[nodiscard]] SavePlan make_global_plan(std::vector<RankPlan>& plans,
                                        std::vector<Entry> known = {});

/// Lists each rank's items, and runs deduplicate() and make_global_plan(). The result has `entries`
/// in their own order.
[[nodiscard]] SavePlan make_save_plan(std::span<const Entry> entries, const Layout& layout,
                                      Balance balance);

/// What a plan file holds.
struct Plan::Boxes {
  struct OfPart {
    std::string name;  ///< Empty for a part that is all that its checkpoint is.
    SavePlan boxes;
    /// What a format that makes its own boxes needs in order to make these again.
    std::vector<MeshAxis> mesh;
    std::string layout_text;
  };
  std::vector<OfPart> parts;  ///< There is at least one.
};

// Plan caching: between two saves, only the plans that changed need to travel.

/// For each rank, its new plan, or nothing if the cached one still holds.
using PlanDelta = std::vector<std::optional<RankPlan>>;

/// Compares the items with their order and hints, as PyTorch does. Unlike PyTorch, it compares
/// their dtypes too.
[[nodiscard]] bool same_plan(const RankPlan& a, const RankPlan& b);

/// Finds the plans that changed. The result has an element for each rank of `current`.
[[nodiscard]] PlanDelta make_delta(std::span<const RankPlan> cached,
                                   std::span<const RankPlan> current);

/// Returns a plan for each rank of `delta`. Throws Error if one is neither in `delta` nor in the
/// cache.
[[nodiscard]] std::vector<RankPlan> merge_delta(std::span<const RankPlan> cached,
                                                const PlanDelta& delta);

}  // namespace shardkit
