/// The names of a mesh's process groups. They must be right, or a collective on a loaded tensor
/// would run in another group.
#pragma once

#include <string>
#include <vector>

#include "lib/layout/mesh.hpp"

namespace shardkit::rank_files {

/// The ranks that differ from `rank` only on the given axes, row by row.
[[nodiscard]] Shape peers_of(const Mesh& mesh, int rank, std::span<const size_t> axes);

/// Learns from one mesh how its program names groups. PyTorch counts the groups that it makes, and
/// names each by its number, or by a hash of its ranks and that number.
class GroupNamer {
 public:
  GroupNamer() = default;
  /// `names` are those that rank 0 had. `has_layout` marks a mesh of the versions of PyTorch in
  /// which any axis that spans the job uses the default group.
  GroupNamer(Mesh mesh, std::vector<std::string> names, bool has_layout);

  /// The name that the same program would give the group of `rank` on that axis of `mesh`.
  [[nodiscard]] std::string name_of(const Mesh& mesh, int rank, size_t axis) const;

  /// Why the names for `mesh` may be wrong; empty if they are known.
  [[nodiscard]] std::string doubt(const Mesh& mesh) const;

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

}  // namespace shardkit::rank_files
