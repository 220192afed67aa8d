#pragma once

#include "lib/model/checkpoint.hpp"

namespace shardkit::deepspeed {

/// Whether a file of this name is one of a ZeRO checkpoint's optimizer files.
[[nodiscard]] bool is_optimizer_file(const std::string& name);

/// Reads ZeRO-1, 2 or 3 as named master weights and Adam moments.
void read(Checkpoint& checkpoint);

}  // namespace shardkit::deepspeed
