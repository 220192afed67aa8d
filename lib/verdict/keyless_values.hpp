/// Comparing the values that a part's files hold beside its entries.
#pragma once

#include "lib/verdict/comparison_side.hpp"

namespace shardkit {

/// The keyless values that the options select, under the keys that the view shows.
[[nodiscard]] std::vector<KeylessValue> keyless_values_of(const Checkpoint& checkpoint,
                                                          const PartView& view);

struct KeylessSide {
  const ComparisonSide& side;
  const Part& part;
  std::vector<KeylessValue> values;
};

/// `of_entries` is how the two parts' entries differ. This takes from it what only describes the
/// layout, and adds the keyless values that differ or that one side lacks.
void compare_keyless_values(const KeylessSide& a, const KeylessSide& b, bool allow_partial,
                            DiffReport& of_entries, ComparisonResult& result);

}  // namespace shardkit
