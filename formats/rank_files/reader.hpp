#pragma once

#include "lib/state_dict/builder.hpp"

namespace shardkit::rank_files {

/// Reads the rank files in the origin's folder, and leaves their FileSet as its extras. Throws
/// Error if they are of several world sizes.
void read_folder(StateDictBuilder& builder);

}  // namespace shardkit::rank_files
