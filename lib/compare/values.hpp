#pragma once

#include <span>

#include "lib/compare/comparison.hpp"

namespace shardkit {

/// Streams both sides, checks every record of both, and adds the differences to `result`.
void compare_values(const StateDict& a, const StateDict& b, std::span<const EntryPair> pairs,
                    std::optional<Tolerance> tolerance, const Runtime& runtime, DiffReport& result);

}  // namespace shardkit
