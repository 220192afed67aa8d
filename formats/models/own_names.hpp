/// Finding a model that was saved under transformers' own names, beneath whatever attributes and
/// wrappers the job put around it.
#pragma once

#include <optional>
#include <vector>

#include "formats/models/architecture.hpp"
#include "formats/models/weights.hpp"

namespace shardkit::models {

struct FoundModel {
  Fit fit;
  /// All weights in the model's dict, each under the name that it has in the model.
  std::vector<Weight> weights;
  /// Their form: that of a model in memory, or else that of the folder which it was loaded from.
  bool is_in_memory = true;
};

/// Looks for either side of `loading`, whose `stored` side is the form in memory. On a tie it takes
/// that form, unless `is_likely_saved`.
[[nodiscard]] FoundModel find_listed_model(std::span<const Weight> weights,
                                           const Correspondence& loading,
                                           const std::optional<Architecture>& architecture,
                                           bool is_likely_saved);

/// For a model whose tensors nothing lists. It goes by the names that the architecture is known to
/// have, or else takes the largest dict.
[[nodiscard]] FoundModel find_unlisted_model(std::span<const Weight> weights,
                                             const std::optional<Architecture>& architecture);

}  // namespace shardkit::models
