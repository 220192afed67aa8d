#pragma once

#include <map>

#include "formats/rank_files/mesh_change.hpp"
#include "formats/torch_save/archive_set.hpp"

namespace shardkit::rank_files {

class Editor;

/// Turns the DeviceMeshes of rank 0's pickle into those of one rank of another job.
class MeshRetargeter {
 public:
  MeshRetargeter(pickle::Document& document, torch_save::ArchiveSet& archives,
                 const MeshChanges& changes, int rank)
      : document_(document), archives_(archives), changes_(changes), rank_(rank) {}

  /// Tensors that shared a mesh still do.
  pickle::Value retarget(pickle::Value old);

 private:
  pickle::Value rebuild(pickle::Value old, const NewMesh& changed, pickle::Value root);
  pickle::Value retarget_layout(pickle::Value mesh, const NewMesh& changed);
  void set_axis_names(Editor& mesh, const NewMesh& changed);
  void set_groups(Editor& mesh, const NewMesh& changed);
  pickle::Value rank_tensor(pickle::Value like, const Shape& shape, const Shape& ranks);

  pickle::Document& document_;
  torch_save::ArchiveSet& archives_;
  const MeshChanges& changes_;
  int rank_;
  std::map<const pickle::Node*, pickle::Value> meshes_;
};

}  // namespace shardkit::rank_files
