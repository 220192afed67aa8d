#pragma once

#include "lib/model/checkpoint.hpp"

namespace shardkit::rank_files {

/// Reads the rank files in the checkpoint's folder. Throws Error if they are of several world
/// sizes.
void read(Checkpoint& checkpoint);

}  // namespace shardkit::rank_files
