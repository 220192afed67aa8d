/// Files of weights that lie beside a model's own. One may be a further module, such as a head or a
/// projector, or a copy of the model, or a job's state. Only its contents tell.
#pragma once

#include <set>
#include <string>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit::hugging_face {

/// Whether the name is that of a file of tensors, in any format.
[[nodiscard]] bool has_name_of_weights(const std::string& name);

struct WeightsContents {
  bool may_have_weights = true;  ///< Stays true for a file that cannot be read.
  /// It holds only tensors, a parameter is among them, and the model has none of their names.
  bool is_further_module = false;
  bool has_secret = false;
};

/// Looks into the torch.save files beside one model.
class FurtherWeights {
 public:
  /// `model` must outlive this object.
  explicit FurtherWeights(const StateDict& model) : model_(model) {}

  [[nodiscard]] WeightsContents look_into(const DataFile& file);

 private:
  [[nodiscard]] bool model_has(std::string_view key);

  const StateDict& model_;
  std::set<std::string_view> key_ends_;  ///< Filled when it is first needed.
};

}  // namespace shardkit::hugging_face
