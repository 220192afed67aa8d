/// DCP with serialization_format=SAFETENSORS, whose data files each hold a safetensors image.
#pragma once

#include "lib/state_dict/builder.hpp"

namespace shardkit::dcp {

/// If the entries of the builder's latest origin are stored so, gives each tensor's chunks their
/// bare data as their records, or reports why not.
void look_into_safetensors_images(StateDictBuilder& builder);

}  // namespace shardkit::dcp
