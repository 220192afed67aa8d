/// What the joiners share.
#pragma once

#include <set>
#include <span>
#include <string>

#include "lib/format/joiner.hpp"

namespace shardkit {

/// Throws Error unless the pieces lie in one folder, or `depth` folders beneath one. Returns that
/// folder: nothing, or its name and a slash.
[[nodiscard]] std::string folder_of_pieces(std::span<const ModelPiece> pieces, int depth);

/// Throws DamagedError with a `missing-file` for each of `wanted` that is no piece. `job` says
/// which job saves those, as in "a job with 4 ranks".
void require_pieces(std::span<const ModelPiece> pieces, const std::set<std::string>& wanted,
                    const std::string& job);

}  // namespace shardkit
