/// The little that is read from a model's JSON files. They are not judged here, so one that cannot
/// be understood says nothing.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "lib/io/readable.hpp"

namespace shardkit::hugging_face {

/// False if `file` is null.
[[nodiscard]] bool mentions(const Readable* file, std::string_view text);

[[nodiscard]] bool is_diffusers_config(const Readable* config);

/// The safetensors file or index that a config tells transformers to load in place of the usual
/// ones, if it names one. `config` may be null.
[[nodiscard]] std::optional<std::string> weights_named_by(const Readable* config);

}  // namespace shardkit::hugging_face
