/// Finding a model that was saved under transformers' own names, beneath whatever attributes and
/// wrappers the job put around it.
#pragma once

#include <optional>
#include <vector>

#include "formats/models/architecture.hpp"
#include "formats/models/wanted_tensors.hpp"
#include "formats/models/weights.hpp"

namespace shardkit::models {

struct FoundModel {
  Fit fit;
  /// All weights in the model's dict, each under the name that it has in the model.
  std::vector<Weight> weights;
  ModelForm form = ModelForm::in_memory;
};

/// Looks for the tensors in either form. Where both fit equally, it takes the `likely` one.
[[nodiscard]] FoundModel find_listed_model(std::span<const Weight> weights,
                                           const WantedTensors& wanted,
                                           const std::optional<Architecture>& architecture,
                                           ModelForm likely);

/// For a model whose tensors nothing lists. It goes by the names that the architecture is known to
/// have, in either form, or else takes the largest dict.
[[nodiscard]] FoundModel find_unlisted_model(std::span<const Weight> weights, const Json& config,
                                             const std::optional<Architecture>& architecture,
                                             ModelForm likely);

}  // namespace shardkit::models
