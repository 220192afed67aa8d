/// The tensors that a config ties to others. An adapter may train them apart.
#pragma once

#include "formats/models/lora/adapted_base.hpp"

namespace shardkit::models {

/// Each copy's name with that of its original.
using TiedNames = std::map<std::string, std::string>;

/// Lists the ties of which `tensors` has at least one side.
[[nodiscard]] TiedNames find_ties(const Json& config, const TensorsByName& tensors);

/// The config with which the one copy in `ties` is a tensor of its own. Throws Error, which names
/// `copy`, if that would change more of the model.
[[nodiscard]] Json without_tie(Json config, const TiedNames& ties, const std::string& copy);

}  // namespace shardkit::models
