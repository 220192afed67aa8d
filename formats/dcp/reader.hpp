#pragma once

#include "lib/model/checkpoint.hpp"

namespace shardkit::dcp {

/// Whether a file of this name is an index or a data file of DCP.
[[nodiscard]] bool is_own_file(const std::string& name);

/// Reads the checkpoint's folder: its `.metadata`, or else its `__N.metadata` files.
void read(Checkpoint& checkpoint);

}  // namespace shardkit::dcp
