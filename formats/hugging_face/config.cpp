#include "formats/hugging_face/config.hpp"

#include <algorithm>
#include <cctype>

#include "formats/hugging_face/file_names.hpp"
#include "lib/base/json.hpp"
#include "lib/io/store.hpp"
#include "lib/numeric/cast.hpp"

namespace shardkit::hugging_face {
namespace {

/// Returns an empty string if there is no file, or it is too large to be a config.
std::string text_of_config(const Readable* file) {
  constexpr int64_t kLargestConfig = 16 << 20;
  if (file == nullptr || file->size() > kLargestConfig) return "";
  return read_all(*file, kLargestConfig);
}

/// A member of a JSON object whose value is a string. The views point into the document.
struct TextMember {
  std::string_view name;
  std::string_view value;
};

/// The strings of a config, and those of the configs nested in it. A tree of the document would not
/// tell where they stand in its text.
std::vector<TextMember> strings_of_configs(std::string_view text) {
  struct Container {
    bool is_config = false;
    std::vector<TextMember> members = {};
  };
  std::vector<Container> open;
  std::vector<TextMember> found;
  std::string_view name;
  char previous = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      const size_t begin = ++at;
      while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
      const std::string_view string = text.substr(begin, at - begin);
      if (previous != ':') {
        name = string;
      } else if (!open.empty()) {
        open.back().members.push_back({name, string});
        open.back().is_config = open.back().is_config || name == "model_type";
      }
    } else if (letter == '{') {
      open.push_back(
          {open.empty() || (name.ends_with("_config") && name != "quantization_config")});
    } else if (letter == '}' && !open.empty()) {
      if (open.back().is_config) std::ranges::copy(open.back().members, std::back_inserter(found));
      open.pop_back();
    }
    if (std::isspace(static_cast<unsigned char>(letter)) == 0) previous = letter;
  }
  std::ranges::sort(found, {}, [](const TextMember& member) { return member.value.data(); });
  return found;
}

}  // namespace

bool mentions(const Readable* file, std::string_view text) {
  return text_of_config(file).find(text) != std::string::npos;
}

bool is_diffusers_config(const Readable* config) {
  return mentions(config, "\"_diffusers_version\"");
}

std::optional<std::string> weights_named_by(const Readable* config) {
  if (!mentions(config, kNameOfWeights)) return std::nullopt;
  try {
    const Json fields = parse_json(text_of_config(config));
    std::string name = json_string(json_member(fields, kNameOfWeights), kNameOfWeights);
    if (!is_safe_path(name) || !names_safetensors(name)) return std::nullopt;
    return name;
  } catch (const Fault&) {
    return std::nullopt;
  }
}

bool is_config_of_model(const Readable& config) {
  const std::string text = text_of_config(&config);
  return std::ranges::any_of(strings_of_configs(text), [](const TextMember& member) {
    return member.name == "model_type" || member.name == "transformers_version" ||
           member.name == "_diffusers_version";
  });
}

std::vector<std::string> model_types_in(const Readable& config) {
  const std::string text = text_of_config(&config);
  std::vector<std::string> types;
  for (const auto& [name, value] : strings_of_configs(text)) {
    if (name == "model_type") types.emplace_back(value);
  }
  return types;
}

std::string with_dtype(const std::string& text, DType dtype) {
  std::string changed;
  const char* done = text.data();
  for (const auto& [name, value] : strings_of_configs(text)) {
    if (name != "dtype" && name != "torch_dtype") continue;
    const std::optional<DType> named = find_dtype(value);
    if (!named || !is_castable(*named)) continue;
    changed.append(done, value.data()).append(dtype_name(dtype));
    done = value.data() + value.size();
  }
  return changed.append(done, text.data() + text.size());
}

std::string without_wrapper_class(std::string text) {
  constexpr std::string_view kMember = "\"architectures\"";
  constexpr std::string_view kWrapper = "FSDP";
  for (size_t at = text.find(kMember); at != std::string::npos; at = text.find(kMember, at + 1)) {
    const size_t list = text.find_first_not_of(": \t\r\n", at + kMember.size());
    if (list == std::string::npos || text[list] != '[') continue;
    for (size_t mark = text.find('"', list); mark < text.find(']', list);
         mark = text.find('"', mark + 1)) {
      if (text.compare(mark + 1, kWrapper.size(), kWrapper) == 0) {
        text.erase(mark + 1, kWrapper.size());
      }
    }
  }
  return text;
}

std::shared_ptr<const Readable> config_with_dtype(const Readable& config, DType dtype) {
  const std::string text = text_of_config(&config);
  std::string changed = with_dtype(text, dtype);
  if (changed == text) return nullptr;
  return std::make_shared<MemoryBytes>(std::move(changed), std::string(config.path()));
}

}  // namespace shardkit::hugging_face
