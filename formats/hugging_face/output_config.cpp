#include "formats/hugging_face/output_config.hpp"

#include <algorithm>
#include <map>

#include "formats/hugging_face/config.hpp"
#include "formats/hugging_face/merged_files.hpp"
#include "lib/numeric/cast.hpp"

namespace shardkit::hugging_face {
namespace {

std::string config_for_weights(const StateDict& weights, const Cast& cast, const BaseModel& base) {
  // An adapter's config says nothing of how its tensors are stored.
  if (base.output_names.library == Library::peft) return base.config_text;
  std::map<DType, int64_t> counts;
  for (const Entry& entry : weights.entries()) {
    if (entry.is_tensor && is_castable(entry.dtype)) counts[entry.dtype] += volume(entry.shape);
  }
  const bool is_quantized = has_quantized_weights(weights);
  std::string text = config_for_export(base, is_quantized);
  if (cast.dtype && cast.reaches_weights_of(weights)) return with_dtype(text, *cast.dtype);
  // Most floats of a quantized model may be its scales.
  if (counts.empty() || (is_quantized && base.config.contains(kQuantizationConfig))) return text;
  const auto count_of_dtype = [](const auto& one) { return one.second; };
  return with_dtype(text, std::ranges::max_element(counts, {}, count_of_dtype)->first);
}

}  // namespace

bool has_quantized_weights(const StateDict& weights) {
  return std::ranges::any_of(weights.entries(), [](const Entry& entry) {
    return entry.is_tensor && !is_castable(entry.dtype) && entry.shape.size() > 1 &&
           element_bytes(entry.dtype) < int{sizeof(int64_t)} && entry.dtype != DType::boolean;
  });
}

ExportedFiles files_of_mapped(const StateDict& weights, const BaseModel& base,
                              std::span<const DataFile> side_files, const Cast& cast) {
  ExportedFiles exported =
      files_of_step_and_base(weights, base, side_files, config_for_weights(weights, cast, base));
  // Servers take a folder with ModelOpt's file for a quantized one.
  const auto stale = std::ranges::find(exported.files, "hf_quant_config.json", &DataFile::name);
  if (stale != exported.files.end() && !has_quantized_weights(weights)) {
    exported.reasons[std::string(stale->content->path())] = "the output is not quantized";
    exported.files.erase(stale);
  }
  return exported;
}

std::vector<DataFile> files_of_model(const StateDict& weights, std::span<const DataFile> side_files,
                                     const Cast& cast) {
  const BaseModel* base = base_model_of(weights);
  if (base == nullptr) return {};
  return files_of_mapped(weights, *base, side_files, cast).files;
}

ExportedFiles with_mended_config(ExportedFiles exported, const StateDict& weights,
                                 const Cast& cast) {
  const auto config = std::ranges::find(exported.files, kModelConfig, &DataFile::name);
  if (config == exported.files.end()) return exported;
  std::string text = text_of(*config);
  const auto change = [&](std::string changed, const char* reason) {
    if (changed == text) return;
    text = std::move(changed);
    const std::string path(config->content->path());
    exported.reasons.emplace(path, reason);
    config->content = std::make_shared<MemoryBytes>(text, path);
  };
  if (cast.dtype && cast.reaches_weights_of(weights)) {
    change(with_dtype(text, *cast.dtype), "it names the new dtype");
  }
  change(without_wrapper_class(text), "its class loses the prefix that FSDP gave it");
  return exported;
}

}  // namespace shardkit::hugging_face
