/// The model that --model names, and what an export takes from it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/hugging_face/output_names.hpp"
#include "lib/base/json.hpp"
#include "lib/base/runtime.hpp"

namespace shardkit::hugging_face {

struct BaseModel {
  std::string config_path;
  std::string config_text;
  Json config;
  /// Nothing if it is a config alone, or its weights are not all there.
  std::optional<StateDict> weights;
  /// Those that go into an export beside the weights and the config.
  std::vector<DataFile> other_files;
  OutputNames output_names;
};

/// `path` is a folder or its config. Throws Error.
[[nodiscard]] BaseModel open_base_model(const std::string& path, const Runtime& runtime);

/// What a checkpoint carries whose keys have been made those of `base`.
struct ModelExtras : FormatExtras {
  std::shared_ptr<const BaseModel> base;
};

/// Null unless the checkpoint is seen as a model.
[[nodiscard]] const BaseModel* base_model_of(const StateDict& state_dict);

/// The text of the config, for weights that are mostly of `dtype`. Nothing else in it changes, but
/// that `is_quantized` false takes the quantization out.
[[nodiscard]] std::string config_for_export(const BaseModel& base, std::optional<DType> dtype,
                                            bool is_quantized);

}  // namespace shardkit::hugging_face
