#include "formats/hugging_face/file_names.hpp"

#include <algorithm>
#include <array>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/io/store.hpp"

namespace shardkit::hugging_face {
namespace {

/// A library's first row is the stem of its safetensors files.
constexpr std::array<std::pair<std::string_view, Library>, 5> kStems = {{
    {"model", Library::transformers},
    {"pytorch_model", Library::transformers},
    {"diffusion_pytorch_model", Library::diffusers},
    {"adapter_model", Library::peft},
    {"pytorch_lora_weights", Library::diffusers_lora},
}};

bool is_weights_suffix(const std::string& word) { return word == "safetensors" || word == "bin"; }

/// `words` are what the dots separate. Older versions of diffusers put the variant before "index".
std::optional<WeightsName> parse_index_name(const std::vector<std::string>& words) {
  const auto suffix = std::find_if(words.begin() + 1, words.end(), is_weights_suffix);
  if (suffix == words.end()) return std::nullopt;
  std::vector<std::string> variant(suffix + 1, words.end() - 1);
  const size_t index_words = std::erase(variant, "index");
  if (index_words != 1 || variant.size() > 1) return std::nullopt;
  return WeightsName{.stem = join(std::span(words.begin(), suffix), "."),
                     .variant = join(variant, "."),
                     .is_safetensors = *suffix == "safetensors",
                     .kind = WeightsFileKind::index};
}

/// Moves a numbering such as "-00001-of-00002" from the stem to the other fields.
void take_numbering(WeightsName& name) {
  constexpr std::string_view kOf = "-of-";
  const size_t of = name.stem.rfind(kOf);
  if (of == std::string::npos || of == 0) return;
  const size_t begin = name.stem.rfind('-', of - 1);
  if (begin == std::string::npos) return;
  const size_t end = std::min(name.stem.find('.', of), name.stem.size());
  const std::vector<int64_t> numbers =
      match_numbers("-#-of-#", name.stem.substr(begin, end - begin));
  if (numbers.empty()) return;
  name.stem.erase(begin, end - begin);
  name.kind = WeightsFileKind::shard;
  name.shard_count = numbers[1];
}

/// Only a library's stem has variants, since any other may have dots of its own.
void take_variant(WeightsName& name) {
  const size_t dot = name.stem.find('.');
  if (dot == std::string::npos || library_of(name.stem.substr(0, dot)) == Library::unknown) return;
  name.variant = name.stem.substr(dot + 1);
  name.stem.resize(dot);
}

}  // namespace

std::optional<WeightsName> parse_weights_name(const std::string& name) {
  const std::vector<std::string> words = split(name, '.');
  if (words.size() < 2 || name.find('/') != std::string::npos) return std::nullopt;
  if (words.back() == "json") return parse_index_name(words);
  if (!is_weights_suffix(words.back())) return std::nullopt;
  WeightsName parsed{.stem = name.substr(0, name.rfind('.')),
                     .is_safetensors = words.back() == "safetensors"};
  take_numbering(parsed);
  take_variant(parsed);
  return parsed;
}

Library library_of(std::string_view stem) {
  for (const auto& [known, library] : kStems) {
    if (known == stem) return library;
  }
  return Library::unknown;
}

Library library_of_file(const std::string& name) {
  const std::optional<WeightsName> parsed = parse_weights_name(name);
  // No library reads "model.bin", which is a common name for raw data.
  if (!parsed || (!parsed->is_safetensors && parsed->stem == "model")) return Library::unknown;
  return library_of(parsed->stem);
}

std::string stem_of(Library library) {
  for (const auto& [stem, known] : kStems) {
    if (known == library) return std::string(stem);
  }
  return "model";
}

bool is_index_name(const std::string& name) {
  const std::optional<WeightsName> parsed = parse_weights_name(name);
  return parsed && parsed->kind == WeightsFileKind::index;
}

bool names_safetensors(const std::string& name) {
  const std::optional<WeightsName> parsed = parse_weights_name(name_of(name));
  return parsed && parsed->is_safetensors;
}

bool is_model_in_other_format(const std::string& name) {
  const bool is_for_other_runtime =
      matches_any(name, {"*.h5", "*.h5.index.json", "*.msgpack", "*.msgpack.index.json", "*.onnx",
                         "*.onnx_data", "*.onnx.data", "*.gguf", "*.tflite", "*.ot",
                         "*.mlpackage/*", "*openvino_model*", "metal/*.bin"});
  const bool is_original =
      matches_any(name, {"original/*.pth", "original/*.safetensors*"}) ||
      matches_any(name_of(name), {"consolidated*.pth", "consolidated*.safetensors*"});
  return is_for_other_runtime || is_original;
}

bool matches_any(const std::string& name, std::initializer_list<const char*> globs) {
  return std::any_of(globs.begin(), globs.end(),
                     [&](const char* glob) { return glob_matches(glob, name); });
}

}  // namespace shardkit::hugging_face
