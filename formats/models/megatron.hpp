/// What Megatron saves beside the tensors, and what it needs there in order to load them.
#pragma once

#include <span>

#include "formats/models/correspondence.hpp"
#include "lib/format/registry.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::models {

/// The arguments that the training job saved, as far as they are numbers, text, flags or lists of
/// those. Null if the job saved none.
[[nodiscard]] Json read_megatron_args(const StateDict& state_dict, const Runtime& runtime);

/// Adds the `_extra_state` objects that Megatron's modules ask for, and sets the output's folder
/// and side files.
void complete_for_megatron(std::span<const NamedTensor> tensors, const Dialect& dialect,
                           StateDictBuilder& builder, FrameworkOutput& output);

}  // namespace shardkit::models
