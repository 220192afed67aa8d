/// DCP with serialization_format=SAFETENSORS, whose data files each hold a safetensors image.
#pragma once

#include "lib/model/checkpoint.hpp"

namespace shardkit::dcp {

[[nodiscard]] bool holds_safetensors_images(const Checkpoint& checkpoint);

/// Makes each tensor's record its bare data, or reports why not.
void locate_in_safetensors_images(Checkpoint& checkpoint);

}  // namespace shardkit::dcp
