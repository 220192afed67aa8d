/// What Megatron saves beside the tensors, and what it needs there in order to load them.
#pragma once

#include <span>

#include "formats/models/correspondence.hpp"
#include "lib/format/registry.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::models {

/// The job's settings under the key `args`; null if it has none there.
[[nodiscard]] Json args_beside_weights(const StateDict& stored, const Runtime& runtime);

/// The config, and the settings that the training job saved, wherever Megatron keeps them. Throws
/// Error if a file of them cannot be understood.
[[nodiscard]] ModelSettings read_settings(const Json& config, const ModelRequest& request);

/// Adds the `_extra_state` objects that Megatron's modules ask for, and sets the output's folder
/// and side files. `args` are the job's settings, or null.
void complete_for_megatron(std::span<const NamedTensor> tensors, const Dialect& dialect,
                           const Json& args, StateDictBuilder& builder, FrameworkOutput& output);

}  // namespace shardkit::models
