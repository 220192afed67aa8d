#pragma once

#include "formats/rank_files/item_index.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::rank_files {

/// Reads an item that was saved as safetensors, where each file has only its rank's local shards.
/// Throws Fault if the index is at fault.
void read_bare_shards(StateDictBuilder& builder, ItemIndex& index, const Family& family);

}  // namespace shardkit::rank_files
