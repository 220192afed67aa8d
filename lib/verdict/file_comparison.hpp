/// Comparing the files of two steps that the entries of their parts do not cover.
#pragma once

#include "lib/inventory/matching.hpp"
#include "lib/verdict/comparison_side.hpp"

namespace shardkit {

/// `equal_parts` are those of `parts` whose entries are equal to the bit. A lone part that turns
/// out to be a mere file on the other side is taken from its side's `lone_parts`.
void compare_other_files(ComparisonSide& a, ComparisonSide& b, std::span<const PartPair> parts,
                         std::span<const PartPair> equal_parts, const CompareOptions& options,
                         const Runtime& runtime, ComparisonResult& result);

}  // namespace shardkit
