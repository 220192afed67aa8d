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
/// Where sentence-transformers lists the parts of a model.
constexpr const char* kModuleList = "modules.json";

/// The loader that looks for weights under a stem.
enum class Library : std::uint8_t { unknown, transformers, diffusers, peft, diffusers_lora };

enum class WeightsPart : std::uint8_t { whole, shard, index };

/// A name such as "model.safetensors", "pytorch_model.fp16-00001-of-00002.bin" or
/// "model.safetensors.index.fp16.json".
struct WeightsName {
  std::string stem;
  std::string variant;         ///< Such as "fp16", or empty.
  bool is_safetensors = true;  ///< Otherwise the weights are torch.save files.
  WeightsPart part = WeightsPart::whole;
  int64_t shard_count = 0;  ///< Of a shard.
};

/// Nothing for any other name, and for one in a subfolder.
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
