/// Which rank would write what, in another layout.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardkit/checkpoint.hpp"

namespace shardkit {

/// The largest world size.
inline constexpr int kMostRanks = 1 << 20;

/// Which of the ranks that hold a copy of an item writes it.
enum class Dedup : std::uint8_t { balanced, lowest };

struct MeshAxis {
  std::string name;
  int size = 1;
};

/// Set at most one of `world_size`, `layout_file`, `like`, `plan_file` and `mesh`. With none, the
/// checkpoint's own layout is kept. docs/layouts.md has the rules.
struct LayoutOptions {
  int world_size = 0;
  /// With `world_size`: split every tensor on this dim, or on its largest.
  std::optional<std::int64_t> shard_dim;
  bool shard_largest_dim = false;

  std::string layout_file;
  std::string like;  ///< The path of a checkpoint whose boxes and owners are to be taken.
  std::string plan_file;

  Dedup dedup = Dedup::balanced;

  /// Only to write rank files anew: the new job's mesh, outermost axis first.
  std::vector<MeshAxis> mesh;
};

/// Whether the options ask for any layout but the checkpoint's own.
[[nodiscard]] bool names_a_layout(const LayoutOptions& options);

struct PlannedItem {
  std::string key;
  Box box;  ///< Has no dims for a scalar or an object.
};

struct Plan {
  std::vector<std::vector<PlannedItem>> ranks;
  std::vector<Finding> warnings;
};

/// Reads no tensor data.
[[nodiscard]] Plan make_plan(const Checkpoint& checkpoint, const LayoutOptions& options);

}  // namespace shardkit
