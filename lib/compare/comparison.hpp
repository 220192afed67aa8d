/// Comparing two state dicts, by their plans or by their values.
#pragma once

#include <span>
#include <vector>

#include "lib/state_dict/state_dict.hpp"
#include "shardkit/compare.hpp"

namespace shardkit {

/// Two objects, or two tensors of one shape whose dtypes can be compared.
struct EntryPair {
  const Entry* a = nullptr;
  const Entry* b = nullptr;
};

/// Compares `a` with `b`. Throws DamagedError if what is to be compared cannot be read.
[[nodiscard]] DiffReport run_comparison(const StateDict& a, const StateDict& b,
                                        const CompareOptions& options, const Runtime& runtime);

/// Streams both sides, checks every record of both, and adds the differences to `result`.
void compare_values(const StateDict& a, const StateDict& b, std::span<const EntryPair> pairs,
                    std::optional<Tolerance> tolerance, const Runtime& runtime, DiffReport& result);

}  // namespace shardkit
