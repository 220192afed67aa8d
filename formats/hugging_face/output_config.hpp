/// The config of an output. transformers loads a model in the dtype that its config names, so that
/// must be the dtype of the weights.
#pragma once

#include <vector>

#include "formats/hugging_face/base_model.hpp"
#include "lib/format/cast_choice.hpp"

namespace shardkit::hugging_face {

/// The text of the base's config, for weights that were mapped to it. Its dtype is that of the
/// cast, or else the one that the weights mostly have.
[[nodiscard]] std::string config_for_weights(const StateDict& weights, const Cast& cast,
                                             const BaseModel& base);

/// Implements Models::files_of_model(), which states the contract.
[[nodiscard]] std::vector<DataFile> files_of_model(const StateDict& weights,
                                                   std::span<const DataFile> side_files,
                                                   const Cast& cast);

/// The files of a model's folder, in which the config names the dtype that the cast gives.
[[nodiscard]] ExportedFiles files_after_cast(ExportedFiles exported, const StateDict& weights,
                                             const Cast& cast);

}  // namespace shardkit::hugging_face
