/// The config of an output. transformers loads a model in the dtype that its config names, so that
/// must be the dtype of the weights.
#pragma once

#include <vector>

#include "formats/hugging_face/base_model.hpp"
#include "lib/format/cast_choice.hpp"

namespace shardkit::hugging_face {

/// Whether some matrix is stored as integers or 8-bit floats.
[[nodiscard]] bool has_quantized_weights(const StateDict& weights);

/// The files beside weights that were mapped to `base`. The config's dtype is that of the cast, or
/// else the one that the weights mostly have.
[[nodiscard]] ExportedFiles files_of_mapped(const StateDict& weights, const BaseModel& base,
                                            std::span<const DataFile> side_files, const Cast& cast);

/// Implements Models::files_of_model(), which states the contract.
[[nodiscard]] std::vector<DataFile> files_of_model(const StateDict& weights,
                                                   std::span<const DataFile> side_files,
                                                   const Cast& cast);

/// The files of a model's folder, in which the config names the dtype that the cast gives, and a
/// class that no wrapper has renamed.
[[nodiscard]] ExportedFiles with_mended_config(ExportedFiles exported, const StateDict& weights,
                                               const Cast& cast);

}  // namespace shardkit::hugging_face
