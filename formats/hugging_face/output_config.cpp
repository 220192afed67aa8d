#include "formats/hugging_face/output_config.hpp"

#include <algorithm>
#include <map>

#include "formats/hugging_face/config.hpp"
#include "lib/numeric/cast.hpp"

namespace shardkit::hugging_face {

std::string config_for_weights(const StateDict& weights, const Cast& cast, const BaseModel& base) {
  std::map<DType, int64_t> counts;
  bool is_quantized = false;
  for (const Entry& entry : weights.entries()) {
    if (!entry.is_tensor) continue;
    if (is_castable(entry.dtype)) {
      counts[entry.dtype] += volume(entry.shape);
    } else if (entry.shape.size() > 1 && element_bytes(entry.dtype) < int{sizeof(int64_t)} &&
               entry.dtype != DType::boolean) {
      is_quantized = true;
    }
  }
  std::string text = config_for_export(base, is_quantized);
  if (cast.dtype && cast.reaches_weights_of(weights)) return with_dtype(text, *cast.dtype);
  // Most floats of a quantized model may be its scales.
  if (counts.empty() || (is_quantized && base.config.contains("quantization_config"))) return text;
  const auto count_of_dtype = [](const auto& one) { return one.second; };
  return with_dtype(text, std::ranges::max_element(counts, {}, count_of_dtype)->first);
}

std::vector<DataFile> files_of_model(const StateDict& weights, std::span<const DataFile> side_files,
                                     const Cast& cast) {
  const BaseModel* base = base_model_of(weights);
  if (base == nullptr) return {};
  const ExportedFiles of_source =
      files_that_go_along(weights, as_in_model_folder(side_files), base->output_names.library);
  std::vector<DataFile> files = with_own_modules(base->side_files, of_source).files;
  files.push_back(
      {kModelConfig, std::make_shared<MemoryBytes>(config_for_weights(weights, cast, *base))});
  return files;
}

ExportedFiles files_after_cast(ExportedFiles exported, const StateDict& weights, const Cast& cast) {
  const auto config = std::ranges::find(exported.files, kModelConfig, &DataFile::name);
  if (config == exported.files.end() || !cast.dtype || !cast.reaches_weights_of(weights)) {
    return exported;
  }
  if (auto changed = config_with_dtype(*config->content, *cast.dtype)) {
    exported.reasons.emplace(config->content->path(), "it names the new dtype");
    config->content = std::move(changed);
  }
  return exported;
}

}  // namespace shardkit::hugging_face
