/// FSDP1's optimizer state: plain 1-D tensors, which nothing marks as sharded.
#pragma once

#include <map>
#include <set>

#include "formats/torch_save/importer.hpp"

namespace shardkit::rank_files {

/// The keys of the leaves that are one rank's piece of such state. With `is_an_optimizer`, the file
/// is known to be an optimizer's state dict, under one step of prefix. Otherwise an optimizer is
/// told by its "param_groups".
[[nodiscard]] std::set<std::string> find_flat_state(std::span<const torch_save::Leaf> leaves,
                                                    bool is_an_optimizer);

/// Collects the pieces as the files are read, and then joins them in rank order.
class FlatStateJoiner {
 public:
  explicit FlatStateJoiner(StateDictBuilder& builder) : builder_(builder) {}

  void add(torch_save::Importer& importer, const torch_save::Leaf& leaf);

  /// Rank R holds the same piece as rank R mod `replica_size`.
  void finish(int replica_size);

 private:
  struct Piece {
    int64_t length = 0;
    Chunk chunk;
  };

  void join(size_t position, std::span<const Piece> pieces, int replica_size);

  StateDictBuilder& builder_;
  std::map<size_t, std::vector<Piece>> pieces_;  ///< By the entry's position.
};

}  // namespace shardkit::rank_files
