#pragma once

#include "formats/torch_save/archive.hpp"
#include "lib/read/record_parser.hpp"

namespace shardkit::torch_save {

/// The tensors of floats that the archive's value reaches, each once: those of a module, a tuple, a
/// sparse tensor or a subclass. Throws Fault.
[[nodiscard]] InnerFloats find_floats_within(Archive& archive);

}  // namespace shardkit::torch_save
