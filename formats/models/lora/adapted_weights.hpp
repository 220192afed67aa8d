/// Which weight each pair of factors is for. A key names only a module, and under
/// `target_parameters` a module may have several, such as the stacked matrices of its experts.
#pragma once

#include "formats/models/lora/adapted_base.hpp"

namespace shardkit::models {

struct AdaptedWeight {
  const AdaptedModule* factors = nullptr;
  std::string name_in_config;  ///< What the config's patterns are matched with.
  /// Set for one of `target_parameters`: whether its matrices are [in, out].
  std::optional<bool> is_transposed;
};

/// By the names that `base` has. `tensors` is the frozen model. Throws Error if the shapes do not
/// tell which of a module's parameters some factors are for, or which way round they apply.
[[nodiscard]] std::map<std::string, AdaptedWeight> find_adapted_weights(
    const AdapterState& state, const AdaptedBase& base, const TensorsByName& tensors);

}  // namespace shardkit::models
