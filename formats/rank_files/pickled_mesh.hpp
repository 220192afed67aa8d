#pragma once

#include <string>
#include <vector>

#include "formats/pickle/value.hpp"
#include "lib/layout/mesh.hpp"

namespace shardkit::rank_files {

// What a pickled DeviceMesh says, in whichever version of PyTorch. Each may throw Fault.

/// Its sizes, and its names if it has any.
[[nodiscard]] Mesh axes_of(pickle::Value mesh);

/// Its global ranks. Newer versions list those of the root for a slice too.
[[nodiscard]] Shape ranks_in(pickle::Value mesh);

/// The names of the saving rank's process groups, by axis; none if the mesh has no groups.
[[nodiscard]] std::vector<std::string> group_names_in(pickle::Value mesh);

/// The mesh that it was sliced from, if it records one; else itself.
[[nodiscard]] pickle::Value root_of(pickle::Value mesh);

/// The positions in each tuple of an older mesh's `_dim_group_infos`.
enum GroupInfo : size_t { kGroupTag, kGroupRanks, kGroupName, kGroupInfoSize };

}  // namespace shardkit::rank_files
