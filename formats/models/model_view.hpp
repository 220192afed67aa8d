/// Viewing a training job's state dict under the names and shapes of its transformers model.
///
/// Each dialect of each framework in the model's family is tried against the keys. The best fit
/// must be exact: no tensor of the model is missing, and only a writer may lose a weight that is
/// left over.
#pragma once

#include "formats/hugging_face/base_model.hpp"
#include "formats/models/mapping.hpp"
#include "lib/format/registry.hpp"
#include "shardkit/checkpoint.hpp"

namespace shardkit::models {

/// What the origin of a state dict from view_as_model() carries.
struct ViewExtras final : hugging_face::ModelExtras {
  /// Null if the model belongs to no known family.
  std::shared_ptr<const Mapping> mapping;
  /// The class in the config only stands for several that the weights fit alike.
  bool names_no_class = false;
};

/// Implements Models::view(), which states the contract.
[[nodiscard]] StateDict view_as_model(const StateDict& selected, const ModelRequest& request);

/// Implements Models::view_for_export(), which states the contract.
[[nodiscard]] std::optional<StateDict> view_for_export(const StateDict& selected,
                                                       const ModelRequest& request);

}  // namespace shardkit::models
