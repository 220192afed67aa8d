/// DTensor and ShardedTensor, the two kinds of sharded tensor, as one rank pickles them.
#pragma once

#include <vector>

#include "formats/torch_save/tensor_pickle.hpp"
#include "lib/layout/mesh.hpp"

namespace shardkit::torch_save {

struct DTensorFields {
  pickle::Value spec;
  pickle::Value mesh;
  Shape mesh_sizes;
  Shape coordinate;
  std::vector<Placement> placements;  ///< As normalize() returns them.
  PlainTensor local;
};

/// Returns nothing if `tensor` is no DTensor. Throws Fault on damage, and Error on a DTensor that
/// is not supported.
[[nodiscard]] std::optional<DTensorFields> as_dtensor(const ForeignTensor& tensor);

/// The tensor's DTensorSpec, whatever its placements are; nothing if it is no DTensor. Throws
/// Fault.
[[nodiscard]] std::optional<pickle::Value> dtensor_spec(const ForeignTensor& tensor);

/// The sizes of a DeviceMesh's axes, outermost first. Throws Fault.
[[nodiscard]] Shape read_mesh_sizes(pickle::Value mesh);

/// The boxes that the rank at `coordinate` holds. They differ from those of boxes_at() only where
/// FSDP and tensor parallelism shard the same dim, which is then cut as fully_shard cuts it.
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

/// The layout objects of a DeviceMesh, outermost first. Each holds the shape and stride of one
/// axis, or in some versions of PyTorch of all axes.
[[nodiscard]] pickle::Values mesh_layouts(pickle::Value mesh);

}  // namespace shardkit::torch_save
