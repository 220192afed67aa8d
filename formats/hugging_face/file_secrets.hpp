/// Taking the secrets out of the files that an export brings.
#pragma once

#include <string>
#include <vector>

#include "formats/safetensors/safetensors.hpp"

namespace shardkit::hugging_face {

/// Takes the secrets out of the metadata, and returns their keys. Some trainers keep their
/// arguments there, one by one or as JSON.
std::vector<std::string> remove_secrets_from(safetensors::Metadata& metadata);

/// If the file is a config or a safetensors file with secrets, gives it contents without them, and
/// returns their keys. Its path() stays that of the stored file.
std::vector<std::string> remove_secrets_from(DataFile& file);

}  // namespace shardkit::hugging_face
