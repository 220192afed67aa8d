#pragma once

#include "formats/torch_save/archive.hpp"

namespace shardkit::torch_save {

/// Gives each path through the archive's state dict containers of its own, so that changing one of
/// flatten()'s leaves in place changes no other. The leaves themselves stay as they are.
void unshare_containers(Archive& archive);

}  // namespace shardkit::torch_save
