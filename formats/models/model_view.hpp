/// Seeing a training checkpoint as the transformers model that it is of.
#pragma once

#include "formats/hugging_face/base_model.hpp"
#include "formats/models/mapping.hpp"
#include "shardkit/checkpoint.hpp"

namespace shardkit::models {

struct ViewExtras final : hugging_face::ModelExtras {
  /// Null if the model is of no family that is known.
  std::shared_ptr<const Mapping> mapping;
};

/// As Models::view().
[[nodiscard]] StateDict view_as_model(const StateDict& selected, const StateDict& stored,
                                      const OpenOptions& options, const Runtime& runtime);

}  // namespace shardkit::models
