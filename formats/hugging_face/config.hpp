/// The few fields of a model's JSON files that decide which weights are loaded. The files are not
/// validated here, so one that does not parse counts as having no fields.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "lib/io/readable.hpp"

namespace shardkit::hugging_face {

/// Whether the file contains `text`. A null file contains nothing.
[[nodiscard]] bool mentions(const Readable* file, std::string_view text);

[[nodiscard]] bool is_diffusers_config(const Readable* config);

/// The safetensors file or index that a config tells transformers to load in place of the usual
/// ones, if it names one. `config` may be null.
[[nodiscard]] std::optional<std::string> weights_named_by(const Readable* config);

}  // namespace shardkit::hugging_face
