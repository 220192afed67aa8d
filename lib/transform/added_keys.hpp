/// Transforms that give a state dict the keys of another.
#pragma once

#include <span>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// The entries of `source`, and then those of `other`. Throws Error if both have the same name at
/// their top, since a framework that merges the two would then lose one.
[[nodiscard]] StateDict joined(const StateDict& source, const StateDict& other);

/// `source`, with a tensor of zeros for each of `patterns`, whose key, path, dtype, shape and role
/// it takes.
[[nodiscard]] StateDict with_zeros_like(const StateDict& source,
                                        std::span<const Entry* const> patterns);

}  // namespace shardkit
