/// The files that a model is made of. An export is often published, so it brings only what the
/// profiles list as a model's, and what those files name in their turn.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit::hugging_face {

/// A source's side files, by the names that they would have in a model folder.
using SourceFiles = std::map<std::string, DataFile>;

/// For each of the files that is no part of the model, the reason.
[[nodiscard]] std::map<std::string, std::string> find_foreign_files(const SourceFiles& files);

/// If the file is a config with secrets, gives it contents without them, and returns their keys.
/// Its path() stays that of the stored file.
std::vector<std::string> remove_secrets_from(DataFile& file);

}  // namespace shardkit::hugging_face
