/// The few fields of a model's JSON files that decide which weights are loaded, and in which dtype.
/// The files are not validated here, so one that does not parse counts as having no fields.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/io/readable.hpp"
#include "shardkit/types.hpp"

namespace shardkit::hugging_face {

/// The setting by which a config names the file of its weights.
constexpr const char* kNameOfWeights = "transformers_weights";

/// Whether the file contains `text`. A null file contains nothing.
[[nodiscard]] bool mentions(const Readable* file, std::string_view text);

[[nodiscard]] bool is_diffusers_config(const Readable* config);

/// The safetensors file or index that a config tells transformers to load in place of the usual
/// ones, if it names one. `config` may be null.
[[nodiscard]] std::optional<std::string> weights_named_by(const Readable* config);

/// Whether a library wrote the file for a model, unlike the settings that a job keeps.
[[nodiscard]] bool is_config_of_model(const Readable& config);

/// The model_type of a config, and those of the configs nested in it.
[[nodiscard]] std::vector<std::string> model_types_in(const Readable& config);

/// The text of a config, with `dtype` wherever it or a nested config names the weights' dtype. No
/// other byte changes.
[[nodiscard]] std::string with_dtype(const std::string& text, DType dtype);

/// The text of a config whose `architectures` lack the prefix that FSDP gives a class's name. No
/// other byte changes.
[[nodiscard]] std::string without_wrapper_class(std::string text);

/// with_dtype() for a file, whose path the result keeps. Null if nothing changes.
[[nodiscard]] std::shared_ptr<const Readable> config_with_dtype(const Readable& config,
                                                                DType dtype);

}  // namespace shardkit::hugging_face
