/// The conventions of a Hugging Face model folder.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lib/model/checkpoint.hpp"

namespace shardkit::safetensors {

/// Each key with the file that holds it.
using WeightMap = std::vector<std::pair<std::string, std::string>>;

using FileReader = std::function<void(Checkpoint&, const std::vector<std::string>& names)>;

/// Reads the files that the index names through `read_files`, and holds them to the index.
void read_indexed(Checkpoint& checkpoint, const std::string& index_name,
                  const FileReader& read_files);

[[nodiscard]] std::string encode_weight_index(const WeightMap& weight_map, int64_t total_bytes);

/// Whether a file is weights in some format, or an index of them.
[[nodiscard]] bool is_weights_file(const std::string& name);

/// The side files that describe the model and its tokenizer, named as they are in a model folder.
[[nodiscard]] std::vector<DataFile> model_files(const Checkpoint& checkpoint);

}  // namespace shardkit::safetensors
