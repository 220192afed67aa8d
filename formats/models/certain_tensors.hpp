/// The tensors that from_pretrained is certain to look for under a config.
#pragma once

#include "formats/models/loaded_tensors.hpp"

namespace shardkit::models {

/// What the class's constructors make under every config, for each layer that `loaded` has.
[[nodiscard]] StatedShapes tensors_by_constructors(const Architecture& architecture,
                                                   const LoadedTensors& loaded);

/// What a built-in family's rules give for the config, under the class's names. Empty if there are
/// no such rules, or if they cannot be applied to it.
[[nodiscard]] ShapesByName tensors_by_family_rules(const Json& config,
                                                   const Architecture& architecture);

}  // namespace shardkit::models
