/// The two kinds of sharded tensor, as one rank pickles them.
#pragma once

#include <vector>

#include "formats/torch_save/tensor_pickle.hpp"
#include "lib/layout/mesh.hpp"

namespace shardkit::torch_save {

struct DTensorParts {
  pickle::Value spec;
  pickle::Value mesh;
  Shape mesh_sizes;
  Shape coordinate;
  std::vector<Placement> placements;  ///< Normalized.
  PlainTensor local;
};

/// Nothing if it is no DTensor. Throws Fault, or Error on what is not supported.
[[nodiscard]] std::optional<DTensorParts> as_dtensor(const ForeignTensor& tensor);

/// Its DTensorSpec, whatever its placements are; nothing if it is no DTensor. Throws Fault.
[[nodiscard]] std::optional<pickle::Value> dtensor_spec(const ForeignTensor& tensor);

/// The sizes of a DeviceMesh's axes, outermost first. Throws Fault.
[[nodiscard]] Shape read_mesh_sizes(pickle::Value mesh);

/// As boxes_at(), but where FSDP and TP shard one dim, as fully_shard cuts it.
[[nodiscard]] std::vector<Box> dtensor_boxes(const Shape& shape, const Shape& mesh_sizes,
                                             const std::vector<Placement>& placements,
                                             const Shape& coordinate);

[[nodiscard]] bool is_sharded_tensor(const ForeignTensor& tensor);

/// The positions in a ShardedTensor's state.
enum ShardedState : size_t { kLocalShards, kMetadata, kProcessGroup, kSpec, kShardedStateSize };

struct LocalShard {
  Box box;
  PlainTensor tensor;
};

/// The non-empty shards that this rank holds; nothing if the tensor is of neither kind.
[[nodiscard]] std::optional<std::vector<LocalShard>> local_shards(const ForeignTensor& tensor);

/// The boxes that this rank holds, whatever its shards are made of; nothing if the tensor is of
/// neither kind. Throws Fault, or Error on a placement that is not supported.
[[nodiscard]] std::optional<std::vector<Box>> held_boxes(const ForeignTensor& tensor);

/// The objects that each hold the shape and stride of a mesh's axes, outermost first.
[[nodiscard]] std::vector<pickle::Value> layout_parts(pickle::Value mesh);

}  // namespace shardkit::torch_save
