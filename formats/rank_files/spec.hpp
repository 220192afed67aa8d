#pragma once

#include "formats/rank_files/mesh_change.hpp"

namespace shardkit::rank_files {

/// A copy of the DTensor's spec with other placements, and with the fields that follow from them.
[[nodiscard]] pickle::Value spec_with_placements(pickle::Document& document,
                                                 const torch_save::DTensorParts& parts,
                                                 std::span<const Placement> placements);

}  // namespace shardkit::rank_files
