/// Edits the pickled meshes and sharded tensors of rank 0 into those of one rank of another job.
#pragma once

#include <map>

#include "formats/pickle/access.hpp"
#include "formats/rank_files/meshes.hpp"
#include "formats/torch_save/archive_set.hpp"
#include "formats/torch_save/sharded.hpp"

namespace shardkit::rank_files {

/// Makes a changed copy of an object. Setting an attribute that the object lacks does nothing, so a
/// caller can set those of every version of PyTorch.
class ObjectEditor {
 public:
  ObjectEditor(pickle::Document& document, pickle::Value object)
      : document_(document), object_(object) {}

  [[nodiscard]] pickle::Value result() const { return object_; }
  [[nodiscard]] const pickle::Value* find(std::string_view name) const {
    return pickle::find_attribute(object_, name);
  }

  ObjectEditor& set(std::string_view name, pickle::Value value) {
    if (find(name) != nullptr) object_ = pickle::object_with(document_, object_, name, value);
    return *this;
  }

  /// Stores the numbers as a list or a tuple, whichever the attribute was.
  ObjectEditor& set_integers(std::string_view name, std::span<const int64_t> numbers) {
    const pickle::Value* old = find(name);
    if (old == nullptr) return *this;
    const pickle::Kind kind =
        old->is(pickle::Kind::list) ? pickle::Kind::list : pickle::Kind::tuple;
    return set(name, document_.integers(kind, numbers));
  }

  void drop(std::string_view name) {
    if (find(name) != nullptr) object_ = pickle::object_without(document_, object_, name);
  }

 private:
  pickle::Document& document_;
  pickle::Value object_;
};

/// The rows that torch.chunk gives to one of `count` shards, as FSDP1 cuts its tensors.
[[nodiscard]] Box rows_of_shard(const Shape& shape, int count, int shard);

/// A copy of a DTensor with all that is alike on every new rank. It still has the old mesh and the
/// old shard, in these two places.
struct DTensorFrame {
  pickle::Value value;
  pickle::Value* mesh = nullptr;
  pickle::Value* shard = nullptr;
};

/// `placements` are those on the new mesh.
[[nodiscard]] DTensorFrame dtensor_frame(pickle::Document& document, pickle::Value value,
                                         const torch_save::DTensorFields& parts, const Entry& entry,
                                         DType dtype, std::span<const Placement> placements);

/// Turns the sharded tensors of rank 0's pickle into those of one rank of another job. It changes
/// the fields that depend on the rank or the world size, and keeps all the rest, so that the result
/// suits the version of PyTorch that wrote the source.
class Retargeter {
 public:
  Retargeter(torch_save::Archive& archive, torch_save::ArchiveSet& archives,
             const MeshChanges& meshes, const RankDevices& devices, int rank)
      : document_(archive.document()),
        archives_(archives),
        devices_(devices),
        meshes_(meshes),
        rank_(rank) {}

  /// Gives what dtensor_frame() made the mesh of this rank and its shard, which is `box`.
  void fill_dtensor(const DTensorFrame& frame, const Entry& entry, DType dtype, const Box& box);

  [[nodiscard]] pickle::Value sharded_tensor(pickle::Value value, const Entry& entry, DType dtype,
                                             int world_size);

 private:
  pickle::Value remote_device(pickle::Value like, int rank);

  /// Returns the new DeviceMesh for an old one. Tensors that shared a mesh still do.
  pickle::Value device_mesh(pickle::Value old);
  pickle::Value rebuild_mesh(pickle::Value old, const NewMesh& changed, pickle::Value root);
  pickle::Value mesh_layout(pickle::Value mesh, const NewMesh& changed);
  void set_axis_names(ObjectEditor& mesh, const NewMesh& changed);
  void set_groups(ObjectEditor& mesh, const NewMesh& changed);
  pickle::Value rank_tensor(pickle::Value like, const Shape& shape, const Shape& ranks);

  pickle::Document& document_;
  torch_save::ArchiveSet& archives_;
  const RankDevices& devices_;
  const MeshChanges& meshes_;
  int rank_;
  std::map<const pickle::Node*, pickle::Value> rebuilt_meshes_;  ///< By the old meshes.
};

}  // namespace shardkit::rank_files
