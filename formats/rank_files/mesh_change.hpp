/// What becomes of each mesh of the job that saved, and of the placements on it.
#pragma once

#include <map>
#include <set>

#include "formats/rank_files/group_names.hpp"
#include "formats/torch_save/sharded.hpp"
#include "lib/layout/layout.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit::rank_files {

/// A mesh of the new job: the whole of `job`, or a slice of it.
struct NewMesh {
  Mesh job;
  GroupNamer groups;
  std::vector<size_t> axes;  ///< Those of `job` that it has.
  /// For each of `axes`, its position in the old mesh; nothing if it is new.
  std::vector<std::optional<size_t>> old_axes;
  /// Whether the mesh that the old one records as its root becomes `job`.
  bool keeps_root = false;

  [[nodiscard]] Mesh own_axes() const;
  [[nodiscard]] Shape coordinate_of(int rank) const;
  [[nodiscard]] std::vector<Placement> placements_for(const torch_save::DTensorParts& old) const;
};

class MeshChanges {
 public:
  /// With `matches_names`, the layout's mesh is matched by the names of its axes, else by position.
  MeshChanges(const Layout& layout, bool matches_names, int old_world_size)
      : layout_(layout), matches_names_(matches_names), old_world_size_(old_world_size) {}

  /// For each DTensor of rank 0 that will be written.
  void note(const torch_save::DTensorParts& parts, const Entry& entry);
  /// Throws Error if the layout does not fit the meshes.
  void settle(Findings& warnings);

  /// For a mesh of rank 0 that has been noted, or for the root that it keeps.
  [[nodiscard]] const NewMesh& of(pickle::Value mesh) const;
  /// The new mesh with the most axes, which spans the job.
  [[nodiscard]] Mesh job_mesh() const;

 private:
  /// Sizes, names of axes and names of groups.
  using Identity = std::tuple<Shape, std::vector<std::string>, std::vector<std::string>>;

  struct OldMesh {
    Mesh axes;
    std::string first_key;
    GroupNamer groups;
    OldMesh* recorded_root = nullptr;
    std::set<size_t> sharded_axes;
    bool has_smaller_slices = false;
    NewMesh changed;
  };

  static Identity identity_of(pickle::Value mesh);
  OldMesh& remember(pickle::Value mesh, const std::string& key);
  OldMesh& find_root(OldMesh& mesh);
  [[nodiscard]] NewMesh change_root(const OldMesh& root, Findings& warnings) const;
  [[nodiscard]] Shape sizes_for_world_size(const OldMesh& root, Findings& warnings) const;
  void match_by_names(const OldMesh& root, NewMesh& changed) const;

  const Layout& layout_;
  bool matches_names_;
  int old_world_size_;
  std::map<Identity, OldMesh> meshes_;
};

/// Throws the Error for an entry that rank files cannot take.
[[noreturn]] void throw_cannot_retarget(const std::string& key, std::string_view why);

}  // namespace shardkit::rank_files
