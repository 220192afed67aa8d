/// The files that a model is made of. An export is often published, so it brings only what the
/// profiles list as a model's, and what those files name in their turn.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "lib/base/codes.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::hugging_face {

/// A source's side files, by the names that they would have in a model folder.
using SourceFiles = std::map<std::string, DataFile>;

/// Whether the file holds settings. The strings of a vocabulary only look like names or secrets.
[[nodiscard]] bool is_settings(const std::string& name);

/// The whole of a config or a script; empty if the file is too large to be one.
[[nodiscard]] std::string text_of(const DataFile& file);

/// A file that an export does not bring.
struct ForeignFile {
  std::string_view reason;
  /// Set if the model may need the file, so that a line of the plan does not say enough.
  std::optional<Code> code = {};
};

/// Those of the files beside the weights of `model` that an export does not bring, by their names.
[[nodiscard]] std::map<std::string, ForeignFile> find_foreign_files(const StateDict& model,
                                                                    const SourceFiles& files);

}  // namespace shardkit::hugging_face
