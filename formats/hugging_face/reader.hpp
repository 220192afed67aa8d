#pragma once

#include <optional>
#include <string>

#include "lib/model/builder.hpp"

namespace shardkit::hugging_face {

/// The files through which a folder's weights are read.
enum class Weights : std::uint8_t { indexed, safetensors_files, one_bin_file };

struct WeightsChoice {
  Weights kind = Weights::indexed;
  std::string file;  ///< The index, or the one file.
};

/// Of several sets of weights in one folder, the one that wins. Nothing if it holds none.
[[nodiscard]] std::optional<WeightsChoice> choose_weights(const Folder& folder);

void read_weights(CheckpointBuilder& builder, const WeightsChoice& weights);

}  // namespace shardkit::hugging_face
