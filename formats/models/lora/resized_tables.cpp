#include "formats/models/lora/resized_tables.hpp"

#include <algorithm>
#include <filesystem>

#include "formats/hugging_face/config.hpp"
#include "formats/hugging_face/file_names.hpp"
#include "formats/hugging_face/own_config.hpp"
#include "formats/models/architecture.hpp"
#include "formats/models/vocabulary.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/io/file.hpp"
#include "lib/numeric/cast.hpp"

namespace shardkit::models {
namespace {

bool is_outside_layers(const LoraKey& key) {
  return !key.model_key.empty() && key.tensor != LoraTensor::original &&
         with_numbers_blanked(key.model_key) == key.model_key;
}

/// The rows of the output layer. Without one, those of the matrix outside the layers that comes
/// nearest to the size which a config has `stated`, or else of the longest.
int64_t token_count_of(const AdapterState& state, std::optional<int64_t> stated) {
  std::vector<int64_t> counts{0};
  for (const auto& [key, entry] : state.tensors) {
    if (!is_outside_layers(key) || entry->shape.size() != 2 || !is_castable(entry->dtype)) continue;
    if (last_name_of(module_of(key.model_key)) == kOutputLayer) return entry->shape[0];
    counts.push_back(entry->shape[0]);
  }
  const int64_t likely = std::max(int64_t{0}, stated.value_or(std::ranges::max(counts)));
  return std::ranges::min(counts, {}, [&](int64_t count) { return std::abs(count - likely); });
}

/// Nothing if the text is no config that states one.
std::optional<int64_t> vocabulary_size_in(const std::string& config_text) {
  return vocabulary_size_of(Json::parse(config_text, nullptr, /*allow_exceptions=*/false));
}

/// Nothing unless the adapter's config names a folder of this machine as its base.
std::optional<int64_t> vocabulary_size_of_base(const AdapterConfig& config) {
  const Json folder = config.setting("base_model_name_or_path");
  if (!folder.is_string() || folder.get<std::string>().empty()) return std::nullopt;
  const auto file = std::filesystem::path(folder.get<std::string>()) / hugging_face::kModelConfig;
  std::error_code unreachable;
  if (!std::filesystem::is_regular_file(file, unreachable)) return std::nullopt;
  return vocabulary_size_in(read_text_file(file));
}

/// Published vocabularies are nearly all padded for the sake of speed, and added tokens end
/// anywhere.
bool is_unpadded(int64_t token_count) {
  constexpr int64_t kPadding = 64;
  constexpr int64_t kLeastPadded = 1024;
  return token_count > kLeastPadded && token_count % kPadding != 0;
}

}  // namespace

ResizedTables::ResizedTables(const AdapterState& state, std::span<const DataFile> own_files) {
  // verl, whose settings have no text, resizes nothing.
  if (state.config.text().empty()) return;
  const std::optional<int64_t> of_base = vocabulary_size_of_base(state.config);
  const DataFile* own = hugging_face::find_own_config(own_files);
  std::optional<int64_t> stated = of_base;
  if (!stated && own != nullptr) stated = vocabulary_size_in(hugging_face::text_of(*own));
  const int64_t count = token_count_of(state, stated);
  // The step's own config may have followed the job.
  if (stated.value_or(count) != count || (!of_base && is_unpadded(count))) token_count_ = count;
}

bool ResizedTables::has(const PeftTensor& tensor) const {
  const Shape& shape = tensor.entry->shape;
  return is_outside_layers(tensor.key) && !shape.empty() &&
         token_count_ == (shape[0] == 1 ? shape.back() : shape[0]);
}

}  // namespace shardkit::models
