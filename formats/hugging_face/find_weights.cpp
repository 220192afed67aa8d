#include "formats/hugging_face/hugging_face.hpp"

#include <algorithm>
#include <array>

#include "formats/hugging_face/config.hpp"
#include "formats/hugging_face/file_names.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"

namespace shardkit::hugging_face {
namespace {

/// The file names that the libraries look for, in the order in which they do. transformers prefers
/// a whole file to an index, and diffusers an index of safetensors to a whole file.
constexpr std::array kUsualNames = {
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "adapter_model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
    "adapter_model.bin",
};

std::vector<std::string> names_where(const Folder& folder, bool (*matches)(const std::string&)) {
  std::vector<std::string> names;
  for (const FileInfo& file : folder.listing()) {
    if (!file.is_folder && matches(file.name)) names.push_back(file.name);
  }
  return names;
}

bool is_safetensors_data(const std::string& name) { return name.ends_with(".safetensors"); }

bool is_safetensors_index(const std::string& name) {
  return is_index_name(name) && names_safetensors(name);
}

/// Other programs call their files .bin too, so the stem must be a library's.
bool is_bin_data(const std::string& name) {
  return name.ends_with(".bin") && library_of_file(name) != Library::unknown;
}

bool is_bin_index(const std::string& name) {
  return is_index_name(name) && !names_safetensors(name);
}

/// The first of the usual names that the folder has. The names that the `preferred` library loads
/// come first.
std::optional<std::string> usual_name_in(const Folder& folder, Library preferred) {
  std::vector<std::string> present;
  for (const char* name : kUsualNames) {
    if (folder.has_file(name)) present.emplace_back(name);
  }
  if (present.empty()) return std::nullopt;
  for (const std::string& name : present) {
    if (library_of_file(name) == preferred) return name;
  }
  return present[0];
}

/// Whether the folder has weights under a name so common that it is a model folder, whatever lies
/// beneath it.
bool has_plain_weights(const Folder& folder) {
  return has_file_where(folder, [](const std::string& name) {
    return is_safetensors_data(name) ||
           matches_any(name, {"model.safetensors.index.json",
                              "diffusion_pytorch_model.safetensors.index.json", "pytorch_model.bin",
                              "pytorch_model.bin.index.json"});
  });
}

bool has_checkpoint_beneath(const Folder& folder, int levels) {
  if (levels == 0) return false;
  const auto holds_checkpoint = [&](const FileInfo& item) {
    if (!item.is_folder || item.name.starts_with('.')) return false;
    const Folder inner = folder.subfolder(item.name);
    const Format* other_format = registry().best_by([&](const Format& format) {
      return format.traits().name == kFormatName ? Evidence::none : format.recognize_folder(inner);
    });
    return other_format != nullptr || has_plain_weights(inner) ||
           has_checkpoint_beneath(inner, levels - 1);
  };
  return std::any_of(folder.listing().begin(), folder.listing().end(), holds_checkpoint);
}

/// All the names of the series that `name`, such as "model-00001-of-00002.safetensors", is one of.
std::vector<std::string> series_of(const std::string& name) {
  constexpr int64_t kLargestNumber = 99999;
  const WeightsName parsed = parse_weights_name(name).value_or(WeightsName());
  if (parsed.kind != WeightsFileKind::shard) return {};
  const size_t number_end = name.rfind("-of-");
  const size_t number_begin = name.rfind('-', number_end - 1) + 1;
  std::vector<std::string> series;
  for (int64_t shard = 1; shard <= std::min(parsed.shard_count, kLargestNumber); ++shard) {
    series.push_back(fmt::format("{}{:0{}}{}", name.substr(0, number_begin), shard,
                                 number_end - number_begin, name.substr(number_end)));
  }
  return series;
}

bool is_index_of_shard(const std::string& index_name, const std::string& shard_name) {
  const std::optional<WeightsName> index = parse_weights_name(index_name);
  const std::optional<WeightsName> shard = parse_weights_name(shard_name);
  return index && shard && index->stem == shard->stem && index->variant == shard->variant;
}

/// Chooses among the data files and the indexes of one format, none of which has a usual name.
/// The result is empty if there are several files and nothing that joins them.
std::vector<std::string> choose_only_set(const Folder& folder, const std::vector<std::string>& data,
                                         const std::vector<std::string>& indexes) {
  if (!data.empty()) {
    if (std::all_of(data.begin(), data.end(), safetensors::rank_of_shard)) return data;
    std::vector<std::string> series = series_of(data[0]);
    if (std::includes(series.begin(), series.end(), data.begin(), data.end())) {
      for (const std::string& index : indexes) {
        if (is_index_of_shard(index, data[0])) return {index};
      }
      return series;
    }
    if (data.size() == 1) return data;
  }
  if (indexes.size() == 1) return indexes;
  if (indexes.empty()) return {};
  throw_cannot_run("{} holds several indexes of weights; name one of {}", printable(folder.path()),
                   summarize_keys(indexes));
}

}  // namespace

bool holds_weights(const Folder& folder) {
  // Files that nothing joins, such as a model and its average, are the parts of a step.
  const bool has_index = has_file_where(folder, is_index_name);
  const bool has_data =
      has_file_where(folder, is_safetensors_data) || has_file_where(folder, is_bin_data);
  const bool is_in_doubt = has_data && !has_index && !usual_name_in(folder, Library::unknown);
  if (is_in_doubt && choose_weights(folder).empty()) return false;
  if (has_plain_weights(folder)) return true;
  // A path to a folder with rarer names and a checkpoint beneath it means that checkpoint.
  constexpr int kLevels = 3;
  const bool has_rarer_names = has_file_where(folder, is_bin_data) || has_index;
  return has_rarer_names && !has_checkpoint_beneath(folder, kLevels);
}

std::vector<std::string> choose_weights(const Folder& folder) {
  const std::shared_ptr<const Readable> config = folder.open(kModelConfig);
  if (const std::optional<std::string> named = weights_named_by(config.get())) return {*named};
  const Library preferred =
      is_diffusers_config(config.get()) ? Library::diffusers : Library::unknown;
  if (const std::optional<std::string> usual = usual_name_in(folder, preferred)) return {*usual};

  const std::vector<std::string> data = names_where(folder, is_safetensors_data);
  const std::vector<std::string> indexes = names_where(folder, is_safetensors_index);
  if (!data.empty() || !indexes.empty()) return choose_only_set(folder, data, indexes);
  return choose_only_set(folder, names_where(folder, is_bin_data),
                         names_where(folder, is_bin_index));
}

}  // namespace shardkit::hugging_face
