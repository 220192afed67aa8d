/// What the files of a Hugging Face model folder are called.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace shardkit::hugging_face {

constexpr std::string_view kFormatName = "hf";
constexpr const char* kModelConfig = "config.json";
constexpr const char* kAdapterConfig = "adapter_config.json";
/// The file in which sentence-transformers lists the modules of a model.
constexpr const char* kModuleList = "modules.json";

/// A library that loads weights. Each looks for files with its own stem, such as "adapter_model".
enum class Library : std::uint8_t { unknown, transformers, diffusers, peft, diffusers_lora };

/// Whether a file holds all the weights, some of them, or the index of the shards.
enum class WeightsFileKind : std::uint8_t { whole, shard, index };

/// A name such as "model.safetensors", "pytorch_model.fp16-00001-of-00002.bin" or
/// "model.safetensors.index.fp16.json".
struct WeightsName {
  std::string stem;
  std::string variant;         ///< Such as "fp16", or empty.
  bool is_safetensors = true;  ///< Otherwise the weights are torch.save files.
  WeightsFileKind kind = WeightsFileKind::whole;
  int64_t shard_count = 0;  ///< For a shard: the number after "-of-".
};

/// Returns nothing if the name is not that of weights or of their index, or lies in a subfolder.
[[nodiscard]] std::optional<WeightsName> parse_weights_name(const std::string& name);

[[nodiscard]] Library library_of(std::string_view stem);
[[nodiscard]] Library library_of_file(const std::string& name);
/// The stem of the library's safetensors files.
[[nodiscard]] std::string stem_of(Library library);
[[nodiscard]] inline bool loads_adapters(Library library) {
  return library == Library::peft || library == Library::diffusers_lora;
}

[[nodiscard]] bool is_index_name(const std::string& name);
/// Whether a file at any depth is named as safetensors, or as an index of them.
[[nodiscard]] bool names_safetensors(const std::string& name);

/// Whether a file at any depth holds the model for another runtime, such as ONNX or TensorFlow, or
/// in its authors' own format.
[[nodiscard]] bool is_model_in_other_format(const std::string& name);

[[nodiscard]] bool matches_any(const std::string& name, std::initializer_list<const char*> globs);

}  // namespace shardkit::hugging_face
