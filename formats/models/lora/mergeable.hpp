/// The kinds of LoRA whose effect is W + s B A, and the refusal of all others.
#pragma once

#include "formats/models/lora/adapter_state.hpp"

namespace shardkit::models {

/// Throws Error, naming the setting or the tensor, if the adapter does more than a merge would. A
/// setting that is unknown here must be off.
void require_mergeable(const AdapterState& state);

/// Throws Error if the adapter's initialization may have changed the weights that it adapts, so
/// that those of the base model are not the ones that it was trained on.
void require_unchanged_base(const AdapterConfig& config);

}  // namespace shardkit::models
