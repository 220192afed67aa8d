/// The format that DeepSpeed's ds_to_universal writes: a folder for each parameter.
#pragma once

#include "lib/state_dict/builder.hpp"

namespace shardkit::deepspeed {

[[nodiscard]] bool is_universal_folder(const Folder& folder);

/// Gives it the keys that the ZeRO checkpoint had from which it was made.
void read_universal(StateDictBuilder& builder);

}  // namespace shardkit::deepspeed
