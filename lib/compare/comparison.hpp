/// Comparing two checkpoints, by their plans or by their values.
#pragma once

#include <vector>

#include "lib/state_dict/state_dict.hpp"
#include "shardkit/diff.hpp"

namespace shardkit {

/// Two objects, or two tensors of one shape whose dtypes can be compared.
struct EntryPair {
  const Entry* a = nullptr;
  const Entry* b = nullptr;
};

/// Throws DamagedError if what is to be compared cannot be read.
[[nodiscard]] DiffReport run_comparison(const StateDict& a, const StateDict& b,
                                        const CompareOptions& options, const Runtime& runtime);

}  // namespace shardkit
