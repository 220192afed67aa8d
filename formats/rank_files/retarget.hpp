#pragma once

#include "formats/rank_files/device_mesh.hpp"
#include "formats/rank_files/devices.hpp"
#include "formats/torch_save/archive_set.hpp"
#include "formats/torch_save/sharded.hpp"

namespace shardkit::rank_files {

/// What all ranks of the new job have in common.
struct NewJob {
  int world_size = 1;
  const MeshChanges& meshes;
  const RankDevices& devices;
};

/// Turns the sharded tensors of rank 0's pickle into those of one rank of another job. It changes
/// the fields that depend on the rank or the world size, and keeps all the rest, so that the result
/// suits the version of PyTorch that wrote the source.
class Retargeter {
 public:
  Retargeter(torch_save::Archive& archive, torch_save::ArchiveSet& archives, const NewJob& job,
             int rank)
      : document_(archive.document()),
        archives_(archives),
        job_(job),
        rank_(rank),
        meshes_(document_, archives, job.meshes, rank) {}

  /// `wanted` are the placements that a layout file gives the entry, if any.
  [[nodiscard]] pickle::Value dtensor(pickle::Value value, const torch_save::DTensorParts& parts,
                                      const Entry& entry, DType dtype,
                                      std::span<const Placement> wanted);

  [[nodiscard]] pickle::Value sharded_tensor(pickle::Value value, const Entry& entry, DType dtype);

 private:
  pickle::Value remote_device(pickle::Value like, int rank);
  pickle::Value with_wrapper(pickle::Value value, const Entry& entry, DType dtype,
                             pickle::Value state);
  pickle::Value with_dtype(pickle::Value holder, DType dtype);
  pickle::Value dtype_global(DType dtype);

  pickle::Document& document_;
  torch_save::ArchiveSet& archives_;
  NewJob job_;
  int rank_;
  MeshRetargeter meshes_;
};

}  // namespace shardkit::rank_files
