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

/// The rules in `file`, or without one those of the model's family. Null if it has none.
[[nodiscard]] std::shared_ptr<const Mapping> find_mapping(const hugging_face::BaseModel& base,
                                                          const std::string& file);

/// Implements Models::view(), which states the contract.
[[nodiscard]] StateDict view_as_model(const StateDict& selected, const ModelRequest& request);

/// Implements Models::view_for_export(), which states the contract.
[[nodiscard]] std::optional<StateDict> view_for_export(const StateDict& selected,
                                                       const ModelRequest& request);

}  // namespace shardkit::models
