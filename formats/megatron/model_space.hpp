/// `fully_sharded_model_space`, the default form of Megatron-Core 0.8 to 0.14. It is read as it is
/// stored, since the versions that wrote it load no other.
#pragma once

#include "lib/state_dict/builder.hpp"

namespace shardkit::megatron {

[[nodiscard]] bool is_in_model_space(const StateDict& stored);

/// Says which versions can load the optimizer, if it has this form.
void warn_of_model_space(StateDictBuilder& builder);

/// Gives each parameter's state the key and the shape that `fully_reshardable` has. Throws Error if
/// some state fits no weight.
void upgrade_state(StateDictBuilder& builder);

}  // namespace shardkit::megatron
