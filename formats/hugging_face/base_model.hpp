/// The model that --model names, and what an export takes from it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/hugging_face/export_files.hpp"
#include "lib/base/json.hpp"
#include "lib/base/runtime.hpp"

namespace shardkit::hugging_face {

constexpr const char* kQuantizationConfig = "quantization_config";

// NOLINTNEXTLINE(bugprone-exception-escape): making a null Json throws nothing.
struct BaseModel {
  std::string config_path;
  /// Where the model lies, which no output may replace. The config may be the step's, elsewhere.
  std::string folder;
  std::string config_text;
  Json config;
  /// The config that came with `weights`, which says how they are quantized. It differs from
  /// `config` where the step has its own.
  Json config_of_weights;
  /// Absent if --model names only a config, or if some of the weights are missing.
  std::optional<StateDict> weights;
  /// The files, such as a tokenizer's, that go into an export beside the weights and the config.
  ExportedFiles side_files;
  OutputNames output_names;
  bool is_folder = false;           ///< Otherwise only a config was named.
  bool has_merged_adapter = false;  ///< The step's adapter has gone into the weights.
};

/// `path` is a model's folder or its config. Throws Error if it is neither.
[[nodiscard]] BaseModel open_base_model(const std::string& path, const Runtime& runtime);

/// The model that a config describes, with no weights and no other file. Throws Error if the file
/// is no JSON object.
[[nodiscard]] BaseModel model_of_config(const Readable& config);

/// Gives `base` the config of `other`. Its weights and their config stay.
void replace_config(BaseModel& base, BaseModel other);

/// Parses a JSON object as Python writes it. Throws Fault if the text is none.
[[nodiscard]] Json parse_config(std::string_view text);

/// Marks a state dict whose keys have been mapped to those of `base`.
struct ModelExtras : FormatExtras {
  std::shared_ptr<const BaseModel> base;
};

/// The model that the state dict's keys were mapped to; null if they were not mapped.
[[nodiscard]] const BaseModel* base_model_of(const StateDict& state_dict);

/// The text of `base.config`, which is `config_text` unless a setting has changed. Its quantization
/// is taken out unless `is_quantized`.
[[nodiscard]] std::string config_for_export(const BaseModel& base, bool is_quantized);

}  // namespace shardkit::hugging_face
