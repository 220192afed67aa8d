/// What a layout would mean: for each rank, for loading, and for flat parameters.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/inspect.hpp"
#include "shardkit/plan.hpp"

namespace shardkit {

struct PlannedWrite {
  std::string key;
  Box box;
  std::optional<std::int64_t> bytes;  ///< Nothing for an object.
};

struct PlannedRead {
  std::string key;
  Box box;
  std::optional<std::int64_t> bytes;  ///< Nothing for an object.
  /// The stored chunk that holds `box`, and its owner.
  Box chunk;
  int from_rank = 0;
};

struct PlanReport {
  /// The plan as a checkpoint with no data, which can be inspected, compared or saved as a plan
  /// file.
  std::shared_ptr<const Checkpoint> plan;
  std::vector<RankLoad> ranks;  ///< What each would write.

  /// The bytes that PyTorch reads, over all ranks, to load into the layout. The first is for the
  /// checkpoint as it is, and is absent if PyTorch cannot load it so. The second is after
  /// resharding.
  std::optional<std::int64_t> load_bytes_now;
  std::int64_t load_bytes_after = 0;
  /// Whether resharding spares any rank the reading of elements that it does not need. It is
  /// absent where `load_bytes_now` is.
  std::optional<bool> gains;

  /// The writes and reads of the one rank that was asked for. It reads from the checkpoint as it
  /// is.
  std::vector<PlannedWrite> writes;
  std::vector<PlannedRead> reads;

  std::vector<Finding> warnings;
};

/// Reads no tensor data.
[[nodiscard]] PlanReport report_plan(const Checkpoint& checkpoint, const LayoutOptions& options,
                                     std::optional<int> rank = std::nullopt,
                                     const Resources& resources = {});

/// The elements of one parameter, from `begin` up to `end` in its memory order, that a rank holds.
struct FlatPiece {
  std::string name;
  Shape shape;
  Shape strides;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::int64_t offset_in_shard = 0;
};

struct FlatRankShard {
  int rank = 0;
  std::vector<FlatPiece> pieces;
  std::int64_t padding = 0;  ///< The elements at the shard's end that lie beyond the unit.
};

struct FlatUnitShards {
  std::string name;
  std::int64_t elements = 0;
  std::int64_t padded_elements = 0;  ///< A multiple of the world size.
  std::vector<FlatRankShard> shards;
};

/// How a job of `world_size` cuts the units in a file as for OpenOptions::flat_params. With `rank`,
/// only that rank's shards are listed.
[[nodiscard]] std::vector<FlatUnitShards> plan_flat_shards(const std::string& flat_params_file,
                                                           int world_size,
                                                           std::optional<int> rank = std::nullopt);

}  // namespace shardkit
