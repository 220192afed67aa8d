#pragma once

#include <string>
#include <vector>

#include "lib/state_dict/builder.hpp"

namespace shardkit::hugging_face {

/// `names` is one index, or the files of weights that have none.
void read_weights(StateDictBuilder& builder, const std::vector<std::string>& names, int threads);

}  // namespace shardkit::hugging_face
