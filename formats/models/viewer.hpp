/// Finding a model among the keys of a state dict, and giving it the names of its base.
#pragma once

#include "formats/models/accounting.hpp"
#include "formats/models/model_view.hpp"
#include "formats/models/scope.hpp"

namespace shardkit::models {

/// The model of `extras` in `source`, whose weights are not quantized. Throws Error if it is not
/// there whole.
[[nodiscard]] StateDict fit_to_model(const StateDict& source, const ViewExtras& extras,
                                     ModelSettings settings, Accounts& accounts,
                                     const Runtime& runtime);

}  // namespace shardkit::models
