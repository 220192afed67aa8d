#pragma once

#include "lib/state_dict/builder.hpp"

namespace shardkit::deepspeed {

/// Reads ZeRO-1, 2 or 3 as named master weights and optimizer states.
void read_folder(StateDictBuilder& builder);

}  // namespace shardkit::deepspeed
