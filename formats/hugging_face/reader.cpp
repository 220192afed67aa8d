#include "formats/hugging_face/reader.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "formats/hugging_face/names.hpp"
#include "formats/safetensors/reader.hpp"
#include "formats/torch_save/importer.hpp"
#include "lib/support/json.hpp"
#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::hugging_face {
namespace {

bool is_safetensors_name(const std::string& name) { return name.ends_with(".safetensors"); }

/// The files that an index names, in the order of their names, each with its keys.
std::vector<IndexFile> read_weight_index(CheckpointBuilder& builder,
                                         const std::string& index_name) {
  std::map<std::string, std::vector<std::string>> keys_by_file;
  read_index_file(builder, {.name = index_name, .missing_code = Code::missing_metadata},
                  [&](const auto& content) {
                    const Json index = parse_json(read_all(*content, limits::kJsonBytes));
                    for (const auto& [key, file] :
                         json_object(json_member(index, "weight_map"), "weight_map")) {
                      keys_by_file[json_string(file, "a file name")].push_back(key);
                    }
                  });
  std::vector<IndexFile> files;
  for (auto& [name, keys] : keys_by_file)
    files.push_back({.name = name, .listed_keys = std::move(keys)});
  return files;
}

void read_indexed(CheckpointBuilder& builder, const std::string& index_name) {
  const std::vector<IndexFile> files = read_weight_index(builder, index_name);
  const std::vector<const IndexFile*> readable = index_name.ends_with(".bin.index.json")
                                                     ? torch_save::read_files(builder, files)
                                                     : safetensors::read_files(builder, files);
  // A file that could not be read is one finding already, so its keys are not reported one by one.
  for (const IndexFile* file : readable) {
    for (const std::string& key : file->listed_keys) {
      if (builder.so_far().find(key) != nullptr) continue;
      builder.report(make_finding(
          Code::missing_storage,
          {.key = key,
           .file = file->name,
           .message =
               fmt::format("{} lists it, but the file does not hold it", printable(index_name))}));
    }
  }
}

/// All the names of the series that `name`, such as "model-00001-of-00002.safetensors", is one of.
std::vector<std::string> series_of(const std::string& name) {
  constexpr size_t kNumberingBytes = std::string_view("-00001-of-00002.safetensors").size();
  constexpr int64_t kLargestNumber = 99999;
  const std::string stem = name.substr(0, name.size() - std::min(name.size(), kNumberingBytes));
  const std::vector<int64_t> numbers =
      match_numbers("-#-of-#.safetensors", name.substr(stem.size()));
  if (numbers.empty()) return {};
  const int64_t count = numbers[1];
  std::vector<std::string> series;
  for (int64_t part = 1; part <= std::min(count, kLargestNumber); ++part) {
    series.push_back(fmt::format("{}-{:05}-of-{:05}.safetensors", stem, part, count));
  }
  return series;
}

/// The safetensors files of a folder with no index that form one checkpoint, with any that their
/// numbering shows to be missing. Throws if they form several.
std::vector<std::string> names_without_index(const Folder& folder) {
  std::vector<std::string> names;
  for (const FileInfo& file : folder.listing()) {
    if (!file.is_folder && is_safetensors_name(file.name)) names.push_back(file.name);
  }
  if (std::all_of(names.begin(), names.end(), safetensors::rank_of_shard)) return names;
  std::vector<std::string> series = series_of(names[0]);
  if (std::includes(series.begin(), series.end(), names.begin(), names.end())) return series;
  if (names.size() == 1) return names;
  throw_cannot_run("{} holds several safetensors files and no index; name one of {}",
                   printable(folder.path()), summarize_keys(names));
}

/// The files that the weights were read through are the folder's own.
void sort_other_files(Origin& origin) {
  const std::set<std::string> own(origin.index_files.begin(), origin.index_files.end());
  origin.kind_of_file = [own](const std::string& name) {
    if (own.contains(name)) return FileKind::own;
    if (!is_weights_file(name)) return FileKind::side;
    // The index of other weights is left out along with them, but is not worth a mention.
    return name.ends_with(".json") ? FileKind::own : FileKind::other_weights;
  };
}

}  // namespace

std::optional<WeightsChoice> choose_weights(const Folder& folder) {
  for (const char* index : {kIndexName, "diffusion_pytorch_model.safetensors.index.json"}) {
    if (folder.has_file(index)) return WeightsChoice{Weights::indexed, index};
  }
  if (has_file_where(folder, is_safetensors_name)) return WeightsChoice{Weights::safetensors_files};
  constexpr const char* kBinIndex = "pytorch_model.bin.index.json";
  if (folder.has_file(kBinIndex)) return WeightsChoice{Weights::indexed, kBinIndex};
  constexpr const char* kBinFile = "pytorch_model.bin";
  if (folder.has_file(kBinFile)) return WeightsChoice{Weights::one_bin_file, kBinFile};
  return std::nullopt;
}

void read_weights(CheckpointBuilder& builder, const WeightsChoice& weights) {
  if (weights.kind == Weights::indexed) {
    read_indexed(builder, weights.file);
  } else if (weights.kind == Weights::one_bin_file) {
    const IndexFile file{.name = weights.file};
    torch_save::read_files(builder, {&file, 1});
  } else {
    std::vector<IndexFile> files;
    for (std::string& name : names_without_index(builder.origin().folder))
      files.push_back({.name = std::move(name)});
    safetensors::read_files(builder, files);
  }
  sort_other_files(builder.origin());
}

}  // namespace shardkit::hugging_face
