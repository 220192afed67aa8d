#include "formats/hugging_face/base_model.hpp"

#include <algorithm>
#include <array>

#include "formats/hugging_face/config.hpp"
#include "formats/hugging_face/hugging_face.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/format/links.hpp"
#include "lib/format/secrets.hpp"
#include "lib/io/file.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::hugging_face {
namespace {

constexpr int64_t kLargestConfigBytes = 16 * kMiB;

/// Python writes these words for numbers that JSON lacks. While a config is parsed they are strings
/// with this mark.
constexpr std::array<std::string_view, 3> kNonFiniteWords = {"-Infinity", "Infinity", "NaN"};
constexpr std::string_view kNonFiniteMark = "number outside JSON: ";

std::string quote_non_finite(std::string_view text) {
  std::string out;
  bool is_in_string = false;
  for (size_t i = 0; i < text.size();) {
    const auto* word = std::ranges::find_if(
        kNonFiniteWords, [&](std::string_view one) { return text.substr(i).starts_with(one); });
    if (!is_in_string && word != kNonFiniteWords.end()) {
      out += fmt::format("\"{}{}\"", kNonFiniteMark, *word);
      i += word->size();
      continue;
    }
    if (text[i] == '"') is_in_string = !is_in_string;
    const size_t length = is_in_string && text[i] == '\\' ? 2 : 1;
    out += text.substr(i, length);
    i += length;
  }
  return out;
}

std::string unquote_non_finite(std::string text) {
  for (const std::string_view word : kNonFiniteWords) {
    const std::string quoted = fmt::format("\"{}{}\"", kNonFiniteMark, word);
    for (size_t at = text.find(quoted); at != std::string::npos; at = text.find(quoted, at)) {
      text.replace(at, quoted.size(), word);
    }
  }
  return text;
}

/// A framework may keep a model's config and tokenizer in a subfolder.
SourceFiles as_in_model_folder(std::span<const DataFile> side_files) {
  SourceFiles files = by_name(side_files);
  const auto config = std::ranges::find_if(side_files, [](const DataFile& file) {
    const std::string folder = parent_of(file.name);
    return name_of(file.name) == kModelConfig && folder == name_of(folder) &&
           frameworks().says(Named::model_folder, folder) != nullptr;
  });
  if (files.contains(kModelConfig) || config == side_files.end()) return files;
  const std::string prefix = parent_of(config->name) + "/";
  for (DataFile file : side_files) {
    if (!file.name.starts_with(prefix)) continue;
    files.erase(file.name);
    file.name.erase(0, prefix.size());
    files.emplace(file.name, file);
  }
  return files;
}

void read_model_folder(const Folder& folder, BaseModel& base) {
  StateDictBuilder builder(
      {.path = folder.path(), .folder = folder, .format = std::string(safetensors::kFormatName)});
  if (holds_weights(folder)) {
    read_weights(builder, choose_weights(folder), thread_count(Resources()));
  }
  StateDict weights = std::move(builder).finish();

  std::vector<DataFile> side_files;
  for (const FileInfo& file : files_in(list_own_tree(folder))) {
    if (std::ranges::count(weights.origin().index_files, file.name) > 0) continue;
    side_files.push_back({file.name, folder.open_existing(file.name)});
  }
  const SourceFiles files = as_in_model_folder(side_files);
  const auto config = files.find(kModelConfig);
  if (config == files.end()) {
    throw_cannot_run("{} has no {}; name the model's folder or its config with --model",
                     printable(folder.path()), kModelConfig);
  }
  base.is_folder = true;
  base.config_path = config->second.content->path();
  base.config_text = read_all(*config->second.content, kLargestConfigBytes);
  base.output_names = choose_output_names(weights, files);
  base.side_files = files_that_go_along(weights, files, base.output_names.library);
  std::erase_if(base.side_files.files,
                [](const DataFile& file) { return file.name == kModelConfig; });
  base.side_files.reasons.erase(std::string(config->second.content->path()));
  if (loads_adapters(base.output_names.library)) {
    throw_cannot_run("{} holds an adapter, and --model needs a whole model",
                     printable(folder.path()));
  }
  if (!weights.incomplete() && !weights.entries().empty()) base.weights = std::move(weights);
}

/// Has `read` fill in the model's `config_text`, and fills in what follows from that.
template <class Read>
BaseModel read_base_model(const std::string& path, const Read& read) {
  BaseModel base{.config_path = path};
  try {
    read(base);
    base.folder = parent_of(base.config_path);
    const std::vector<std::string> secrets = remove_secrets(base.config_text);
    base.config_text = without_wrapper_class(std::move(base.config_text));
    base.config = parse_config(base.config_text);
    base.config_of_weights = base.config;
    if (base.is_folder) return base;
    for (const std::string& key : secrets) {
      base.side_files.secrets.push_back(fmt::format("{}: {}", kModelConfig, key));
    }
  } catch (const Fault& fault) {
    throw_cannot_run("{} is no model's config: {}", printable(base.config_path), fault.what());
  }
  base.output_names = names_for_config(MemoryBytes(base.config_text), Library::transformers);
  return base;
}

}  // namespace

BaseModel open_base_model(const std::string& path, const Runtime& runtime) {
  const std::shared_ptr<const Store> store = store_for(path, runtime);
  const std::optional<FileInfo> info = store->stat(path);
  if (!info && store->is_remote()) throw_cannot_run("{}: no such file or folder", printable(path));
  return read_base_model(path, [&](BaseModel& base) {
    if (info && info->is_folder) return read_model_folder(Folder(store, path), base);
    base.config_text =
        info && store->is_remote()
            ? read_all(*Folder(store, parent_of(path), *info).open_existing(info->name),
                       kLargestConfigBytes)
            : read_text_file(path);
  });
}

BaseModel model_of_config(const Readable& config) {
  return read_base_model(std::string(config.path()), [&](BaseModel& base) {
    base.config_text = read_all(config, kLargestConfigBytes);
  });
}

void replace_config(BaseModel& base, BaseModel other) {
  if (base.config.contains(kNameOfWeights) || other.config.contains(kNameOfWeights)) {
    base.output_names = std::move(other.output_names);
  }
  base.config_path = std::move(other.config_path);
  base.config_text = std::move(other.config_text);
  base.config = std::move(other.config);
}

Json parse_config(std::string_view text) {
  Json config = parse_json(quote_non_finite(text));
  static_cast<void>(json_object(config, "it"));
  return config;
}

const BaseModel* base_model_of(const StateDict& state_dict) {
  const auto* extras = dynamic_cast<const ModelExtras*>(state_dict.origin().extras.get());
  return extras != nullptr ? extras->base.get() : nullptr;
}

std::string config_for_export(const BaseModel& base, bool is_quantized) {
  Json config = base.config;
  if (!is_quantized) {
    config.erase(kQuantizationConfig);
    config.erase("compression_config");  // Its name in early versions of compressed-tensors.
  }
  // Python's json takes neither a byte-order mark nor comments.
  const bool is_plain =
      Json::accept(quote_non_finite(base.config_text)) && !base.config_text.starts_with('\xef');
  if (is_plain && config == parse_config(base.config_text)) return base.config_text;
  return unquote_non_finite(dump_json(config, /*indent=*/2)) + "\n";
}

}  // namespace shardkit::hugging_face
