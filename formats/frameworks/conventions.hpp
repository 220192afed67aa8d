#pragma once

#include "lib/format/conventions.hpp"

namespace shardkit::frameworks {

/// Those of DeepSpeed, Megatron, verl and accelerate.
[[nodiscard]] Conventions make_conventions();

}  // namespace shardkit::frameworks
