#pragma once

#include "formats/rank_files/device_mesh.hpp"
#include "formats/torch_save/archive_set.hpp"
#include "formats/torch_save/sharded.hpp"

namespace shardkit::rank_files {

/// Turns the sharded tensors of rank 0's pickle into those of one rank of another job. It changes
/// the fields that depend on the rank or the world size, and keeps all the rest, so that the result
/// suits the version of PyTorch that wrote the source.
class Retargeter {
 public:
  /// `mesh` is that of a layout file, if there is one.
  Retargeter(torch_save::Archive& archive, torch_save::ArchiveSet& archives, int old_world_size,
             int world_size, std::optional<Shape> mesh, int rank)
      : document_(archive.document()),
        archives_(archives),
        old_world_size_(old_world_size),
        world_size_(world_size),
        given_mesh_(std::move(mesh)),
        rank_(rank),
        meshes_(document_, archives, world_size, rank) {}

  /// `wanted` are the placements that a layout file gives the entry, if any.
  [[nodiscard]] pickle::Value dtensor(pickle::Value value, const torch_save::DTensorParts& parts,
                                      const Entry& entry, DType dtype,
                                      std::span<const Placement> wanted);

  [[nodiscard]] pickle::Value sharded_tensor(pickle::Value value, const Entry& entry, DType dtype);

  /// Whether a mesh had a replicate axis of several ranks, which has now shrunk to one rank.
  [[nodiscard]] bool lost_replicate_axis() const { return lost_replicate_axis_; }

 private:
  Shape choose_mesh(const torch_save::DTensorParts& parts, const Entry& entry);

  pickle::Value with_wrapper(pickle::Value value, const Entry& entry, DType dtype,
                             pickle::Value state);
  pickle::Value with_dtype(pickle::Value holder, DType dtype);
  pickle::Value dtype_global(DType dtype);

  pickle::Document& document_;
  torch_save::ArchiveSet& archives_;
  int old_world_size_;
  int world_size_;
  std::optional<Shape> given_mesh_;
  int rank_;
  bool lost_replicate_axis_ = false;
  MeshRetargeter meshes_;
};

}  // namespace shardkit::rank_files
