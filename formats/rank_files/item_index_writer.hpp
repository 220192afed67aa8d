#pragma once

#include "formats/rank_files/rewriter.hpp"

namespace shardkit::rank_files {

/// The source's index of items, as the new job would have saved it. Where it differs from what a
/// job expects, torch_checkpointing reshards as it loads and then skips all values but tensors.
[[nodiscard]] std::string item_index_for(const WriteJob& job, const Rewriter& rewriter);

}  // namespace shardkit::rank_files
