#pragma once

#include <span>

#include "lib/compare/comparison.hpp"

namespace shardkit {

/// Two objects, or two tensors of one shape whose dtypes can be compared.
struct EntryPair {
  const Entry* a = nullptr;
  const Entry* b = nullptr;
};

/// Streams both sides, checks every record of both, and adds the differences to `result`.
void compare_values(const Checkpoint& a, const Checkpoint& b, std::span<const EntryPair> pairs,
                    std::optional<Tolerance> tolerance, const Runtime& runtime, Comparison& result);

/// Runs `work`, and makes the findings of a DamagedError in it say which checkpoint they are about.
/// Those that say so already are left alone, so the innermost call wins.
void naming_checkpoint(const Checkpoint& checkpoint, const std::function<void()>& work);

}  // namespace shardkit
