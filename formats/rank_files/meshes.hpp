/// The device meshes of the job that saved, and what becomes of them in a job with other ranks.
#pragma once

#include <map>
#include <set>

#include "formats/rank_files/file_set.hpp"
#include "formats/torch_save/sharded.hpp"

namespace shardkit::rank_files {

// These functions read a pickled DeviceMesh of any version of PyTorch. Each may throw Fault.

/// The sizes of the mesh's axes, and their names if they have any.
[[nodiscard]] Mesh axes_of(pickle::Value mesh);

/// The mesh's global ranks; none if it does not tell them. Newer versions list those of the root
/// for a slice too.
[[nodiscard]] Shape ranks_in(pickle::Value mesh);

/// The names of the saving rank's process groups, by axis; none if the mesh has no groups.
[[nodiscard]] std::vector<std::string> group_names_in(pickle::Value mesh);

/// The mesh that `mesh` was sliced from, if it records one; else `mesh` itself.
[[nodiscard]] pickle::Value root_of(pickle::Value mesh);

/// The positions in each tuple of an older mesh's `_dim_group_infos`. PyTorch 2.1 stores no name.
enum GroupInfo : size_t { kGroupTag, kGroupRanks, kGroupName };

/// The tag of a group that its program gave none is this prefix and the group's name.
constexpr std::string_view kGroupTagPrefix = "ptd:";

/// The ranks that differ from `rank` only on the given axes, row by row.
[[nodiscard]] Shape peers_of(const Mesh& mesh, int rank, std::span<const size_t> axes);

/// Learns from one mesh how its program names process groups. PyTorch counts the groups that it
/// makes, and names each by its number, or by a hash of its ranks and that number. The names must
/// be right, or a collective on a loaded tensor would run in another group.
class GroupNamer {
 public:
  GroupNamer() = default;
  /// `names` are those that rank 0 had. `has_layout` marks a mesh of the versions of PyTorch in
  /// which any axis that spans the job uses the default group.
  GroupNamer(Mesh mesh, std::vector<std::string> names, bool has_layout);

  /// The name that the same program would give the group of `rank` on that axis of `mesh`.
  [[nodiscard]] std::string name_of(const Mesh& mesh, int rank, size_t axis) const;

  /// Returns an empty text if the names for `mesh` are known.
  [[nodiscard]] std::string why_names_may_be_wrong(const Mesh& mesh) const;

 private:
  enum class Scheme : std::uint8_t { unseen, numbered, hashed, unknown };

  [[nodiscard]] bool uses_default_group(const Mesh& mesh, size_t axis) const;
  [[nodiscard]] int64_t position_among_groups(const Mesh& mesh, int rank, size_t axis) const;

  Mesh old_;
  std::vector<std::string> old_names_;
  bool has_layout_ = false;
  bool never_uses_default_group_ = false;
  Scheme scheme_ = Scheme::unseen;
  int64_t first_count_ = 1;
};

/// A mesh of the new job: the whole of `job`, or a slice of it.
struct NewMesh {
  Mesh job;
  GroupNamer groups;
  std::vector<size_t> axes;  ///< The axes of `job` that this mesh has.
  /// For each of `axes`, its position in the old mesh; nothing if it is new.
  std::vector<std::optional<size_t>> old_axes;
  /// Whether the mesh that the old one records as its root becomes `job`.
  bool keeps_root = false;

  [[nodiscard]] Mesh own_axes() const;
  [[nodiscard]] Shape coordinate_of(int rank) const;
  [[nodiscard]] std::vector<Placement> placements_for(const torch_save::DTensorFields& old) const;
};

/// Decides the new mesh for each old one: add every DTensor, call decide(), and then ask.
class MeshChanges {
 public:
  /// With `matches_names`, the layout's mesh is matched by the names of its axes, else by position.
  MeshChanges(const Layout& layout, bool matches_names, const FileSet& set, bool may_be_of_fsdp1)
      : layout_(layout),
        matches_names_(matches_names),
        old_world_size_(set.world_size()),
        has_verl_names_(set.naming == FileSet::Naming::verl),
        may_be_of_fsdp1_(may_be_of_fsdp1) {}

  /// Takes a DTensor of rank 0 that will be written.
  void add(const torch_save::DTensorFields& parts, const Entry& entry);
  /// Throws Error if the layout does not fit the meshes.
  void decide(Findings& warnings);

  /// What becomes of the mesh of a DTensor that was added, or of the root that this mesh keeps.
  [[nodiscard]] const NewMesh& of(pickle::Value mesh) const;
  /// The new mesh with the most axes, which spans the job.
  [[nodiscard]] Mesh job_mesh() const;

 private:
  /// A mesh is known by its sizes, the names of its axes and the names of its groups.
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
  [[nodiscard]] Mesh mesh_for_world_size(const OldMesh& root, Findings& warnings) const;
  static void match_by_names(const OldMesh& root, const Mesh& wanted, NewMesh& changed);

  const Layout& layout_;
  bool matches_names_;
  int old_world_size_;
  bool has_verl_names_;
  bool may_be_of_fsdp1_;
  std::map<Identity, OldMesh> meshes_;
};

/// Throws the Error for an entry that rank files cannot take.
[[noreturn]] void throw_cannot_retarget(const std::string& key, std::string_view why);

}  // namespace shardkit::rank_files
