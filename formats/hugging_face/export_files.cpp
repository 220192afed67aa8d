#include "formats/hugging_face/export_files.hpp"

#include <algorithm>
#include <set>

#include "formats/common/index_file.hpp"
#include "formats/hugging_face/config.hpp"
#include "formats/hugging_face/file_secrets.hpp"
#include "formats/hugging_face/further_weights.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/torch_save/importer.hpp"
#include "lib/base/keys.hpp"
#include "lib/format/format.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit::hugging_face {
namespace {

bool marks_training_checkpoint(const std::string& name) {
  return frameworks().says(Named::shows_training, name) != nullptr;
}

/// Whether a file that no model needs has not been fetched, as in a clone of just the weights.
bool is_placeholder(const DataFile& file) {
  const bool is_optional = library_of_file(name_of(file.name)) == Library::unknown &&
                           matches_any(file.name, {"*.bin", "*.pt", "*.pth"});
  return is_optional && is_lfs_pointer(read_head(*file.content, Format::kHeadSize));
}

class SideFileSorter {
 public:
  SideFileSorter(const StateDict& source, const SourceFiles& files, Library library)
      : source_(source), files_(files), library_(library) {
    for (const auto& [name, file] : files) {
      if (marks_training_checkpoint(name)) training_folders_.insert(parent_of(name));
    }
    if (const auto config = files.find(kModelConfig); config != files.end()) {
      named_weights_ = weights_named_by(config->second.content.get());
    }
    for (const Entry& entry : source.entries()) stored_keys_.insert(entry.stored_key());
    for (const auto& [name, file] : files) {
      if (is_nested_copy(file)) folders_of_copies_.insert(parent_of(name));
    }
  }

  /// Why the file stays behind even if it has the name of a model's file; empty if it need not.
  [[nodiscard]] std::string_view why_not_along(const DataFile& file) const {
    if (is_training_state(file.name)) return "it is training state";
    if (is_copy_of_weights(file)) return "it is another copy of the weights";
    if (folders_of_copies_.contains(parent_of(file.name))) {
      return "it belongs to another copy of the weights";
    }
    return is_placeholder(file) ? "it stands for a file that was never fetched" : "";
  }

 private:
  [[nodiscard]] bool is_training_state(const std::string& name) const {
    if (marks_training_checkpoint(name) || frameworks().is_pointer(name_of(name))) return true;
    if (frameworks().says_of_any(Named::step, parent_of(name)) != nullptr) return true;
    for (std::string folder = parent_of(name); folder != "."; folder = parent_of(folder)) {
      if (training_folders_.contains(folder)) return true;
    }
    return false;
  }

  [[nodiscard]] bool is_copy_of_weights(const DataFile& file) const {
    const std::string base_name = name_of(file.name);
    if (is_model_in_other_format(file.name) || safetensors::rank_of_shard(base_name)) return true;
    if (file.name == named_weights_) return true;
    const Library owner = library_of_file(base_name);
    const bool is_at_top = base_name == file.name;
    if (owner == Library::unknown) return is_at_top && is_copy_under_other_name(file);
    // An adapter and the model that it adapts are no copies of each other.
    if (loads_adapters(owner) != loads_adapters(library_)) return false;
    return is_at_top || !subfolders_hold_modules();
  }

  /// A model's subfolders hold its further modules, while a training checkpoint's hold its exports.
  [[nodiscard]] bool subfolders_hold_modules() const {
    const std::string& format = source_.origin().format;
    return format == safetensors::kFormatName || format == torch_save::kFormatName ||
           files_.contains(kModuleList);
  }

  /// Tells a copy from a further module of the model, such as a value head, by its keys.
  [[nodiscard]] bool is_copy_under_other_name(const DataFile& file) const {
    if (matches_any(file.name, {"model.pt", "model.pth", "model.ckpt*", "pytorch_model.pt"})) {
      return true;
    }
    const std::optional<WeightsName> parsed = parse_weights_name(file.name);
    if (!parsed) return false;
    // An index or a shard that was not read is stale, and might take the name of a new one.
    if (parsed->kind != WeightsFileKind::whole) return true;
    return parsed->is_safetensors && shares_keys(file);
  }

  /// Whether the file is a copy of the weights in a subfolder, such as "best_model/" or an earlier
  /// export. If the model has a list of modules, its subfolders are taken to hold those.
  [[nodiscard]] bool is_nested_copy(const DataFile& file) const {
    const std::string base_name = name_of(file.name);
    const Library owner = library_of_file(base_name);
    if (base_name == file.name || owner != library_ || is_index_name(base_name) ||
        files_.contains(kModuleList) || is_training_state(file.name)) {
      return false;
    }
    // PEFT saves each further adapter of a model in a subfolder, under the same keys.
    if (library_ == Library::peft) return !subfolders_hold_modules();
    return !base_name.ends_with(".safetensors") || shares_keys(file);
  }

  [[nodiscard]] bool shares_keys(const DataFile& file) const {
    try {
      const safetensors::Header header = safetensors::read_header(*file.content, 0);
      return std::any_of(
          header.tensors.begin(), header.tensors.end(),
          [&](const EntryInfo& tensor) { return stored_keys_.contains(tensor.key); });
    } catch (const Fault&) {
      // Nothing can load a damaged file, so it is left behind as a copy is.
      return true;
    }
  }

  const StateDict& source_;
  const SourceFiles& files_;
  Library library_;
  std::set<std::string> training_folders_;
  std::set<std::string> folders_of_copies_;
  std::optional<std::string> named_weights_;
  std::set<std::string> stored_keys_;
};

/// Returns null if there is no such file.
const Readable* content_of(const SourceFiles& files, const std::string& name) {
  const auto found = files.find(name);
  return found == files.end() ? nullptr : found->second.content.get();
}

/// Tells the library from the config files, for a source whose own name tells nothing, such as a
/// model that was resharded to DCP.
Library library_by_config(const SourceFiles& files) {
  if (is_diffusers_config(content_of(files, kModelConfig))) return Library::diffusers;
  const bool has_adapter_file = std::any_of(files.begin(), files.end(), [](const auto& file) {
    return library_of_file(file.first) == Library::peft;
  });
  const bool is_adapter =
      files.contains(kAdapterConfig) && !files.contains(kModelConfig) && !has_adapter_file;
  return is_adapter ? Library::peft : Library::transformers;
}

}  // namespace

SourceFiles by_name(std::span<const DataFile> files) {
  SourceFiles named;
  for (const DataFile& file : files) named.emplace(file.name, file);
  return named;
}

ExportedFiles files_that_go_along(const StateDict& source, const SourceFiles& files,
                                  Library library) {
  const SideFileSorter sorter(source, files, library);
  ExportedFiles exported;
  SourceFiles candidates;
  for (const auto& [name, file] : files) {
    if (const std::string_view reason = sorter.why_not_along(file); !reason.empty()) {
      exported.reasons.emplace(file.content->path(), reason);
    } else {
      candidates.emplace(name, file);
    }
  }
  const std::map<std::string, ForeignFile> foreign = find_foreign_files(source, candidates);
  for (auto& [name, file] : candidates) {
    if (const auto found = foreign.find(name); found != foreign.end()) {
      exported.reasons.emplace(file.content->path(), found->second.reason);
      if (found->second.code) exported.missed.insert(*found);
      continue;
    }
    if (const std::vector<std::string> keys = remove_secrets_from(file); !keys.empty()) {
      exported.reasons.emplace(file.content->path(),
                               "its secrets are taken out: " + summarize_keys(keys));
      for (const std::string& key : keys) {
        exported.secrets.push_back(fmt::format("{}: {}", name, key));
      }
    }
    exported.files.push_back(std::move(file));
  }
  return exported;
}

OutputNames names_for_config(const Readable& config, Library library) {
  const std::optional<std::string> named = weights_named_by(&config);
  return {library, named.value_or(stem_of(library) + ".safetensors.index.json"), kModelConfig,
          /*needs_index=*/named.has_value()};
}

OutputNames choose_output_names(const StateDict& source, const SourceFiles& files) {
  const std::vector<std::string>& read_through = source.origin().index_files;
  const std::string first_file = read_through.empty() ? "" : read_through[0];
  const Library by_name = library_of_file(first_file);
  // Weights under transformers' name may be an earlier export of a model that diffusers must load.
  const bool is_misnamed =
      by_name == Library::transformers && is_diffusers_config(content_of(files, kModelConfig));
  const Library library =
      by_name == Library::unknown || is_misnamed ? library_by_config(files) : by_name;
  const std::string stem = stem_of(library);
  if (library == Library::peft) return {library, stem + ".safetensors", kAdapterConfig};
  if (library == Library::diffusers_lora) return {library, stem + ".safetensors", ""};
  // sentence-transformers reads a static embedding by itself, from one file.
  if (mentions(content_of(files, kModuleList), "StaticEmbedding\"")) {
    return {library, stem + ".safetensors", ""};
  }

  const Readable* config = content_of(files, kModelConfig);
  if (weights_named_by(config)) return names_for_config(*config, library);
  // Another stem in a folder shows that some loader looks for it, unless there is a config whose
  // library would not. A file that was named by itself may be called anything.
  const WeightsName parsed = parse_weights_name(first_file).value_or(WeightsName());
  const bool is_folders_own = !source.origin().is_single_file && !parsed.stem.empty() &&
                              !safetensors::rank_of_shard(first_file);
  if (by_name == Library::unknown && (parsed.kind == WeightsFileKind::index ||
                                      (is_folders_own && !files.contains(kModelConfig)))) {
    return {library, parsed.stem + ".safetensors.index.json", kModelConfig,
            /*needs_index=*/parsed.kind == WeightsFileKind::index};
  }
  return {library, stem + ".safetensors.index.json", kModelConfig};
}

}  // namespace shardkit::hugging_face
