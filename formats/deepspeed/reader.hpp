#pragma once

#include "lib/model/builder.hpp"

namespace shardkit::deepspeed {

/// Whether a file of this name is one of a ZeRO checkpoint's optimizer files.
[[nodiscard]] bool is_optimizer_file(const std::string& name);

/// Whether a job writes a file of this name only under tensor, pipeline or expert parallelism.
[[nodiscard]] bool shows_model_parallelism(const std::string& name);

/// Reads ZeRO-1, 2 or 3 as named master weights and Adam moments.
void read_folder(CheckpointBuilder& builder);

}  // namespace shardkit::deepspeed
