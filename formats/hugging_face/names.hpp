/// What the files of a Hugging Face model folder are called.
#pragma once

#include <string>
#include <vector>

#include "lib/model/checkpoint.hpp"

namespace shardkit::hugging_face {

/// The index that we write, and the first that we look for.
constexpr const char* kIndexName = "model.safetensors.index.json";

/// Whether a file is weights in some format, or an index of them.
[[nodiscard]] bool is_weights_file(const std::string& name);

/// The side files that describe the model and its tokenizer, named as they are in a model folder.
[[nodiscard]] std::vector<DataFile> model_files(const Checkpoint& checkpoint);

}  // namespace shardkit::hugging_face
