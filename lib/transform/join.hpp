/// The transform from several state dicts to one: model-parallel pieces become the whole model.
/// Each block of a piece becomes a chunk that views the piece's record. So a lost block is a gap,
/// and a tensor that several pieces hold has replicas, which the usual checks compare.
#pragma once

#include <span>

#include "lib/format/joiner.hpp"
#include "lib/transform/transforms.hpp"

namespace shardkit {

/// The entries of `plan`, with a line in the view's key actions for all else that the pieces hold.
/// The pieces are of one format, and their files' names are relative to the folder of `origin`.
/// Throws Error if a block is not within its source, or cannot be cut from it.
[[nodiscard]] PartView join_pieces(Origin origin, std::span<const ModelPiece> pieces,
                                   const JoinPlan& plan);

}  // namespace shardkit
