#pragma once

#include "lib/model/builder.hpp"

namespace shardkit::deepspeed {

/// Reads ZeRO-1, 2 or 3 as named master weights and optimizer states.
void read_folder(CheckpointBuilder& builder);

}  // namespace shardkit::deepspeed
