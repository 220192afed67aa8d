#pragma once

#include <string>
#include <vector>

#include "lib/model/builder.hpp"

namespace shardkit::hugging_face {

/// `names` is one index, or the files of weights that have none.
void read_weights(CheckpointBuilder& builder, const std::vector<std::string>& names, int threads);

}  // namespace shardkit::hugging_face
