/// What Megatron keeps beside the tensors, and what it needs there to start from a checkpoint.
#pragma once

#include <span>

#include "formats/models/correspondence.hpp"
#include "lib/format/models.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::models {

/// The arguments that the job saved, as far as they are numbers, text, flags or lists of those.
/// Null if it saved none.
[[nodiscard]] Json read_megatron_args(const StateDict& state_dict, const Runtime& runtime);

/// Adds the objects that its modules ask for, and sets the output's folder and files.
void complete_for_megatron(std::span<const NamedTensor> tensors, const Dialect& dialect,
                           StateDictBuilder& builder, FrameworkOutput& output);

}  // namespace shardkit::models
