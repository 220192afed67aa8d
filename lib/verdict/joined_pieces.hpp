/// The damage that shows only once a step's pieces are joined.
#pragma once

#include "lib/inventory/checkpoint.hpp"
#include "shardkit/validate.hpp"

namespace shardkit {

/// Finds a lost last piece, a gap, and copies of a parameter that differ between pieces. Requires
/// that each piece has passed its own checks. Pieces that cannot be joined give no finding, but
/// throw Error if the options name a model.
[[nodiscard]] Findings check_joined_pieces(const Checkpoint& checkpoint, ValidationLevel level,
                                           const Runtime& runtime);

}  // namespace shardkit
