/// Which parts of two steps stand for each other.
#pragma once

#include <string>
#include <vector>

#include "lib/jobs/steps/step.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit {

struct PartPair {
  const Part* a = nullptr;
  const Part* b = nullptr;
};

/// Pieces, or per-rank files, that both steps have in different numbers.
struct CountMismatch {
  std::string family;  ///< Their name in A, with `*` for each number.
  PartKind kind = PartKind::ordinary;
  size_t in_a = 0;
  size_t in_b = 0;
};

struct PartMatch {
  std::vector<PartPair> pairs;  ///< In A's order.
  std::vector<const Part*> only_in_a;
  std::vector<const Part*> only_in_b;
  std::vector<CountMismatch> mismatches;
};

/// Parts match by name, with step numbers aside. Main parts that are left over match each other.
[[nodiscard]] PartMatch match_parts(const Step& a, const Step& b);

/// What `step` lacks that `reference` has. `match` has `step` as A. Another count of per-rank files
/// is a warning, and the rest are `missing-part` errors.
[[nodiscard]] std::vector<Finding> find_missing_parts(const Step& step, const PartMatch& match,
                                                      std::string_view reference_name);

}  // namespace shardkit
