/// Comparing two state dicts by their digests, since the values of one or both are out of reach.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lib/compare/summary.hpp"
#include "shardkit/compare.hpp"

namespace shardkit {

/// What a saved document says of one entry's value.
struct SavedValue {
  EntrySummary summary;
  std::optional<std::string> preview;
};

struct DigestSide {
  const StateDict& state_dict;
  /// Unset if the state dict has its values, which are then read and checked.
  std::function<const SavedValue&(const Entry&)> saved_value_of;
};

/// Adds to `unproven` each key for which a saved side lacks the digest that would decide. Throws
/// DamagedError.
[[nodiscard]] DiffReport compare_digests(const DigestSide& a, const DigestSide& b,
                                         const Runtime& runtime,
                                         std::vector<std::string>& unproven);

}  // namespace shardkit
