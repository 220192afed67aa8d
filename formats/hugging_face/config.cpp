#include "formats/hugging_face/config.hpp"

#include "formats/hugging_face/file_names.hpp"
#include "lib/base/json.hpp"
#include "lib/io/store.hpp"

namespace shardkit::hugging_face {
namespace {

/// Returns an empty string if there is no file, or it is too large to be a config.
std::string text_of_config(const Readable* file) {
  constexpr int64_t kLargestConfig = 16 << 20;
  if (file == nullptr || file->size() > kLargestConfig) return "";
  return read_all(*file, kLargestConfig);
}

}  // namespace

bool mentions(const Readable* file, std::string_view text) {
  return text_of_config(file).find(text) != std::string::npos;
}

bool is_diffusers_config(const Readable* config) {
  return mentions(config, "\"_diffusers_version\"");
}

std::optional<std::string> weights_named_by(const Readable* config) {
  constexpr const char* kField = "transformers_weights";
  if (!mentions(config, kField)) return std::nullopt;
  try {
    const Json fields = parse_json(text_of_config(config));
    std::string name = json_string(json_member(fields, kField), kField);
    if (!is_safe_path(name) || !names_safetensors(name)) return std::nullopt;
    return name;
  } catch (const Fault&) {
    return std::nullopt;
  }
}

}  // namespace shardkit::hugging_face
