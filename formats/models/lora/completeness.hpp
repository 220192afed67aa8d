/// Whether an adapter has all that its config says was trained, and nothing else.
#pragma once

#include "formats/models/lora/adapted_base.hpp"

namespace shardkit::models {

/// Throws Error if the key flags leave out a trained tensor, or if the config does not target a
/// module that has factors.
void require_as_configured(const AdapterState& state);

/// Throws Error if the adapter lacks one of `modules_to_save`, as far as that shows with no base.
void require_saved_modules(const AdapterState& state);

/// Throws Error if the config says that a tensor of `base` was adapted or trained whole, and the
/// adapter has nothing for it. `changed` has the base's names for all that it adapts or replaces.
void require_all_trained(const AdapterState& state, const AdaptedBase& base,
                         const std::set<std::string>& changed, const Json& model_config);

}  // namespace shardkit::models
