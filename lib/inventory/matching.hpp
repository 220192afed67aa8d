/// Which parts of two steps stand for each other.
#pragma once

#include <string>
#include <vector>

#include "lib/inventory/inventory.hpp"

namespace shardkit {

struct PartPair {
  const Part* a = nullptr;
  const Part* b = nullptr;
};

/// Pieces, or per-rank files, that both steps have in different numbers.
struct CountMismatch {
  std::string series;  ///< Their name in A, with `*` for each number.
  PartKind kind = PartKind::ordinary;
  size_t in_a = 0;
  size_t in_b = 0;
  std::vector<const Part*> of_a;
  std::vector<const Part*> of_b;
};

struct PartMatch {
  std::vector<PartPair> pairs;  ///< In A's order.
  std::vector<const Part*> only_in_a;
  std::vector<const Part*> only_in_b;
  std::vector<CountMismatch> mismatches;
};

/// Parts match by name, with step numbers aside. Two parts that are left over match if each
/// is where its checkpoint was found.
[[nodiscard]] PartMatch match_parts(const Inventory& a, const Inventory& b);

/// Matches per-rank files by their ranks. A file whose name has no rank is that of rank 0.
[[nodiscard]] PartMatch match_ranks(const CountMismatch& files);

}  // namespace shardkit
