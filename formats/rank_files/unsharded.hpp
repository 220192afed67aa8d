/// Values that differ between ranks although nothing marks them as sharded.
#pragma once

#include <map>
#include <set>

#include "formats/torch_save/importer.hpp"
#include "lib/format/per_rank_state.hpp"

namespace shardkit::rank_files {

/// FSDP1 saves its optimizer's state as plain 1-D tensors, a shard on each rank. Returns the keys
/// of the leaves that are such shards. With `is_an_optimizer`, the file is known to be an
/// optimizer's state dict, under one step of prefix. Otherwise an optimizer is told by its
/// "param_groups".
[[nodiscard]] std::set<std::string> find_flat_state(std::span<const torch_save::Leaf> leaves,
                                                    bool is_an_optimizer);

/// Collects the shards of flat state as the files are read, and then joins them in rank order.
class FlatStateJoiner {
 public:
  explicit FlatStateJoiner(StateDictBuilder& builder) : builder_(builder) {}

  void add(torch_save::Importer& importer, const torch_save::Leaf& leaf);

  /// Rank R holds the same shard as rank R mod `replica_size`.
  void finish(int replica_size);

 private:
  struct FlatShard {
    int64_t length = 0;
    Chunk chunk;
  };

  void join(size_t position, std::span<const FlatShard> shards, int replica_size);

  StateDictBuilder& builder_;
  std::map<size_t, std::vector<FlatShard>> shards_;  ///< By the entry's position.
};

/// Tells per-rank values, which each rank keeps for itself, from copies of rank 0's. It must see
/// rank 0's file first.
class PerRankValueFinder {
 public:
  /// The path that the leaf's entry is to have. The leaf holds no sharded tensor.
  [[nodiscard]] NestingPath path_for(torch_save::Archive& archive, const torch_save::Leaf& leaf,
                                     int rank);

 private:
  std::map<std::string, std::string> first_digests_;
};

}  // namespace shardkit::rank_files
