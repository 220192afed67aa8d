#pragma once

#include <map>

#include "formats/torch_save/archive_set.hpp"

namespace shardkit::rank_files {

/// Turns the DeviceMeshes of rank 0's pickle into those of one rank of another job.
class MeshRetargeter {
 public:
  MeshRetargeter(pickle::Document& document, torch_save::ArchiveSet& archives, int world_size,
                 int rank)
      : document_(document), archives_(archives), world_size_(world_size), rank_(rank) {}

  /// `sizes` multiply to the world size. Tensors that shared a mesh still do.
  pickle::Value retarget(pickle::Value old, const Shape& sizes);

 private:
  pickle::Value retarget_layout(pickle::Value mesh, const Shape& sizes);
  pickle::Value rank_tensor(pickle::Value like, const Shape& shape);

  pickle::Document& document_;
  torch_save::ArchiveSet& archives_;
  int world_size_;
  int rank_;
  std::map<std::pair<const pickle::Node*, Shape>, pickle::Value> meshes_;
};

}  // namespace shardkit::rank_files
