/// Which rank of which job saved a file, as its sharded tensors tell.
#pragma once

#include <optional>
#include <span>

#include "formats/torch_save/flatten.hpp"
#include "lib/layout/mesh.hpp"

namespace shardkit::rank_files {

struct Saver {
  int rank = 0;
  int world_size = 1;
  /// If false, the job may be larger: an older slice, or a mesh built by hand, has only some ranks.
  bool knows_world_size = false;
  /// The largest mesh in the file.
  Mesh mesh;
  /// How many ranks, from rank 0 on, hold one copy of every tensor between them.
  int replica_size = 1;
  /// The rank's coordinate on an axis of pipeline stages; 0 if there is none.
  int64_t stage = 0;
};

/// Nothing if no leaf is a sharded tensor that tells.
[[nodiscard]] std::optional<Saver> find_saver(std::span<const torch_save::Leaf> leaves);

}  // namespace shardkit::rank_files
