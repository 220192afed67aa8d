/// Reading an index such as `model.safetensors.index.json`, which says which file holds each key.
#pragma once

#include <string>
#include <vector>

#include "formats/common/index_file.hpp"

namespace shardkit::hugging_face {

/// The files that an index names, in the order of their names, each with its keys. What is wrong
/// with the index becomes a finding.
[[nodiscard]] std::vector<IndexFile> read_weight_index(StateDictBuilder& builder,
                                                       const std::string& index_name);

}  // namespace shardkit::hugging_face
