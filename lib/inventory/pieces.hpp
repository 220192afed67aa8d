/// The model that a step's pieces are together, as one more part. That part is not among the
/// inventory's, so the jobs that cover a whole step see each file once.
#pragma once

#include <optional>

#include "lib/inventory/checkpoint.hpp"

namespace shardkit {

/// Nothing unless a joiner knows the files that hold the step's weights, and these need joining.
[[nodiscard]] std::optional<Part> find_joined_part(const Checkpoint& checkpoint,
                                                   const Runtime& runtime);

/// Reads the index of each piece, and joins them. Throws DamagedError if one is missing or damaged,
/// and Error if nothing tells how they fit.
[[nodiscard]] PartView read_joined_part(const Checkpoint& checkpoint, const Part& joined,
                                        const Runtime& runtime);

}  // namespace shardkit
