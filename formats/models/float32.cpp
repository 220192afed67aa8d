#include "formats/models/float32.hpp"

#include <algorithm>
#include <set>

#include "formats/hugging_face/base_model.hpp"
#include "formats/hugging_face/config.hpp"
#include "lib/base/keys.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::models {
namespace {

const Json& float32_tables() {
  static const Json tables =
      parse_json(std::ranges::find(built_in_mappings(), "float32", &BuiltInFile::name)->text);
  return tables;
}

/// transformers searches a key for each name. Here the name must also end a word, since the key may
/// have a prefix that the model's own lacks, and "network" holds T5's "wo".
bool has_any_name(std::string_view key, const std::set<std::string>& names) {
  return std::ranges::any_of(names, [&](const std::string& name) {
    for (size_t at = key.find(name); at != key.npos; at = key.find(name, at + 1)) {
      if (at + name.size() == key.size() || !is_letter(key[at + name.size()])) return true;
    }
    return false;
  });
}

/// The model_type of the base, or else of each config that lies with the weights.
std::vector<std::string> model_types_of(const StateDict& weights,
                                        std::span<const DataFile> configs) {
  if (const hugging_face::BaseModel* base = hugging_face::base_model_of(weights)) {
    return hugging_face::model_types_in(MemoryBytes(base->config_text));
  }
  std::vector<DataFile> files(configs.begin(), configs.end());
  // A file that is named by itself has no side files, though it may lie in its model's folder.
  const Folder& folder = weights.origin().folder;
  if (weights.origin().is_single_file && files.empty()) {
    files.push_back({.content = folder.store().open(folder.path_of(hugging_face::kModelConfig))});
  }
  std::vector<std::string> types;
  for (const DataFile& file : files) {
    if (!file.content) continue;
    std::ranges::copy(hugging_face::model_types_in(*file.content), std::back_inserter(types));
  }
  return types;
}

/// Whether most of the weights' elements have fewer bits than float32.
bool is_mostly_narrow(const StateDict& weights) {
  int64_t lead = 0;
  for (const Entry& entry : weights.entries()) {
    const bool is_wide = is_castable(entry.dtype) && element_bytes(entry.dtype) > 2;
    if (entry.dtype != DType::int64) lead += is_wide ? -volume(entry.shape) : volume(entry.shape);
  }
  return lead > 0;
}

class Float32Finder {
 public:
  Float32Finder(const StateDict& weights, std::span<const DataFile> configs, DType dtype)
      : dtype_(dtype), in_any_model_(float32_tables()["in_any_model"]) {
    for (const std::string& type : model_types_of(weights, configs)) {
      add_names("always", type);
      if (dtype == DType::float16) add_names("under_float16", type);
    }
    const hugging_face::BaseModel* base = hugging_face::base_model_of(weights);
    if (base != nullptr && base->weights && is_mostly_narrow(*base->weights)) {
      narrow_base_ = &*base->weights;
    }
  }

  [[nodiscard]] bool is_kept(const Entry& entry) const {
    if (!entry.is_tensor || !is_castable(entry.dtype)) return false;
    if (has_any_name(entry.key, in_any_model_)) return true;
    // How the model was released counts for more than what a version of transformers loads it in.
    const Entry* in_base = narrow_base_ != nullptr ? narrow_base_->find(entry.key) : nullptr;
    if (in_base != nullptr && in_base->dtype == DType::float32) return true;
    if (in_base != nullptr && in_base->dtype == dtype_) return false;
    return has_any_name(entry.key, in_family_);
  }

 private:
  void add_names(const char* table, const std::string& type) {
    for (const Json& name : float32_tables()[table].value(type, Json::array())) {
      in_family_.insert(name.get<std::string>());
    }
  }

  DType dtype_;
  std::set<std::string> in_any_model_;
  std::set<std::string> in_family_;
  const StateDict* narrow_base_ = nullptr;
};

}  // namespace

std::optional<StateDict> mark_float32(const StateDict& weights, std::span<const DataFile> configs,
                                      DType dtype) {
  if (element_bytes(dtype) >= element_bytes(DType::float32)) return std::nullopt;
  const Float32Finder finder(weights, configs, dtype);
  const auto is_kept = [&](const Entry& entry) { return finder.is_kept(entry); };
  if (std::ranges::none_of(weights.entries(), is_kept)) return std::nullopt;
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(weights);
  builder.keep_findings_of(weights);
  builder.reserve_entries(weights.entries().size());
  for (Entry entry : weights.entries()) {
    if (is_kept(entry)) entry.keep_in_float32();
    builder.add_entry(std::move(entry));
  }
  return std::move(builder).finish();
}

}  // namespace shardkit::models
