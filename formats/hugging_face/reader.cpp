#include "formats/hugging_face/hugging_face.hpp"

#include <map>
#include <set>

#include "formats/hugging_face/file_names.hpp"
#include "formats/hugging_face/weight_index.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/torch_save/importer.hpp"
#include "lib/base/text.hpp"
#include "lib/format/links.hpp"

namespace shardkit::hugging_face {
namespace {

/// Adds the leaves of a torch.save file whose keys `wanted` accepts, and returns the other keys.
/// Returns nothing if the file could not be read.
std::optional<std::vector<std::string>> import_keys(
    StateDictBuilder& builder, const IndexFile& file,
    const std::function<bool(const std::string&)>& wanted) {
  std::vector<std::string> passed_over;
  const bool was_read =
      torch_save::import_file(builder, file, /*rank=*/0, [&](torch_save::Importer& importer) {
        importer.for_each_leaf(importer.leaves({}), [&](const torch_save::Leaf& leaf) {
          std::string key = join_path(leaf.path);
          if (wanted(key)) {
            importer.add_whole(leaf.path, leaf.value);
          } else {
            passed_over.push_back(std::move(key));
          }
        });
      });
  if (!was_read) return std::nullopt;
  return passed_over;
}

/// `file` holds `keys`, although the index names other files for them. This reads the keys that
/// those other files turned out to lack, since the libraries find such keys too.
void settle_misplaced(StateDictBuilder& builder, const IndexFile& file,
                      const std::vector<std::string>& keys) {
  std::set<std::string> lacking;
  std::vector<std::string> overruled;
  for (const std::string& key : keys) {
    if (builder.so_far().find(key) == nullptr) {
      lacking.insert(key);
    } else {
      overruled.push_back(key);
    }
  }
  if (!overruled.empty()) safetensors::report_overruled(builder, file.name, overruled);
  if (lacking.empty()) return;
  import_keys(builder, file, [&](const std::string& key) { return lacking.contains(key); });
  // The file was listed when it was first read.
  builder.origin().index_files.pop_back();
}

/// Reads the torch.save files that an index names, and returns those that could be read.
std::vector<const IndexFile*> read_bin_shards(StateDictBuilder& builder,
                                              std::span<const IndexFile> files) {
  Origin& origin = builder.origin();
  origin.format = torch_save::kFormatName;
  origin.likely_writer = "torch.save";
  origin.world_size = 1;
  std::map<std::string_view, const IndexFile*> file_of_key;
  for (const IndexFile& file : files) {
    for (size_t i = 0; i < file.listed_keys.size(); ++i) {
      file_of_key.emplace(file.listed_keys[i], &file);
    }
  }
  std::vector<const IndexFile*> readable;
  std::map<const IndexFile*, std::vector<std::string>> misplaced;
  for (const IndexFile& file : files) {
    const auto belongs_here = [&](const std::string& key) {
      const auto named = file_of_key.find(key);
      return named == file_of_key.end() || named->second == &file;
    };
    std::optional<std::vector<std::string>> passed_over = import_keys(builder, file, belongs_here);
    if (!passed_over) continue;
    readable.push_back(&file);
    misplaced[&file] = std::move(*passed_over);
  }
  for (const auto& [file, keys] : misplaced) settle_misplaced(builder, *file, keys);
  return readable;
}

/// The keys of the outermost dicts of the files that have been read.
std::set<std::string> outermost_keys(const StateDictBuilder& builder) {
  std::set<std::string> keys;
  for (const Entry& entry : builder.entries_of_origin()) keys.insert(path_or_key(entry)[0].text());
  for (const EmptyContainer& container : builder.so_far().empty_containers()) {
    keys.insert(container.path[0].text());
  }
  return keys;
}

void read_indexed(StateDictBuilder& builder, const std::string& index_name, int threads) {
  std::vector<IndexFile> files = read_weight_index(builder, index_name);
  const std::vector<const IndexFile*> may_lack_keys =
      names_safetensors(index_name) ? safetensors::read_files(builder, files, threads)
                                    : read_bin_shards(builder, files);
  std::optional<std::set<std::string>> outermost;
  // A file that could not be read is one finding already, so its keys are not reported one by one.
  for (const IndexFile* file : may_lack_keys) {
    for (const std::string& key : file->listed_keys.strings()) {
      if (builder.so_far().find(key) != nullptr) continue;
      // An index of an optimizer's shards lists each parameter, whose state is a dict of entries.
      if (!outermost) outermost = outermost_keys(builder);
      if (outermost->contains(key)) continue;
      builder.report(make_finding(
          Code::missing_storage,
          {.key = key,
           .file = file->name,
           .message =
               fmt::format("{} lists it, but the file does not hold it", printable(index_name))}));
    }
  }
}

void read_unindexed(StateDictBuilder& builder, const std::vector<std::string>& names, int threads) {
  std::vector<IndexFile> files;
  for (const std::string& name : names) files.push_back({.name = name});
  if (names_safetensors(names[0])) {
    safetensors::read_files(builder, files, threads);
  } else {
    torch_save::read_files(builder, files);
  }
}

/// Whether a file at any depth is a copy of the model that `library` loads, or a shard that
/// cannot stand alone. A further module, such as a value head or an adapter, is neither.
bool is_other_copy(const std::string& name, Library library) {
  if (is_model_in_other_format(name) || safetensors::rank_of_shard(name)) return true;
  const std::optional<WeightsName> parsed = parse_weights_name(name);
  if (!parsed) return false;
  if (parsed->kind != WeightsFileKind::whole) return true;
  const Library owner = library_of_file(name);
  return owner != Library::unknown && loads_adapters(owner) == loads_adapters(library);
}

/// The shards of a series can be read without their index, but no library looks for them.
void warn_if_index_is_needed(StateDictBuilder& builder, const std::string& first_name) {
  const std::optional<WeightsName> parsed = parse_weights_name(first_name);
  if (!parsed || parsed->kind != WeightsFileKind::shard ||
      library_of_file(first_name) == Library::unknown) {
    return;
  }
  builder.report(as_warning(
      make_finding(Code::missing_metadata,
                   {.message = "the shards have no index, and their library will not find them "
                               "without one; `shardkit convert --to hf` writes it"})));
}

}  // namespace

void read_weights(StateDictBuilder& builder, const std::vector<std::string>& names, int threads) {
  if (is_index_name(name_of(names[0]))) {
    read_indexed(builder, names[0], threads);
  } else {
    read_unindexed(builder, names, threads);
    warn_if_index_is_needed(builder, names[0]);
  }
  Origin& origin = builder.origin();
  for (const FileInfo& file : files_in(list_own_tree(origin.folder))) {
    if (is_other_copy(file.name, library_of_file(names[0]))) origin.other_copies.insert(file.name);
  }
}

}  // namespace shardkit::hugging_face
