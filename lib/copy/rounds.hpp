/// The order in which files that take only whole parts are filled.
#pragma once

#include <vector>

#include "lib/copy/portion.hpp"
#include "lib/io/sink.hpp"

namespace shardkit {

/// How large the parts of a plan are, and how many are held at once.
struct PartBudget {
  int64_t part_bytes = 0;
  /// How many files are filled side by side. A source whose axis changes is read once for each such
  /// group of files.
  int64_t most_files = 0;
  /// The most parts of a round, unless it has more files.
  int64_t round_parts = 0;
  /// How many parts may still be on their way while the next round is filled.
  int64_t spare_parts = 0;
};

/// `wants_long_rounds` is for a source in which each round has to start its records anew.
[[nodiscard]] PartBudget make_part_budget(const CopyPlan& plan, PartLimits limits,
                                          bool wants_long_rounds);

/// Whole parts that are filled at once.
struct Round {
  Portion portion;
  /// The rounds of a group follow each other, and go through the same files from start to end.
  size_t group = 0;
  int64_t bytes = 0;
  int64_t parts = 0;
};

/// Covers the files of planned size. Each round takes the same fraction of each file of its group,
/// so that it meets about the same rows of the same tensors in all.
[[nodiscard]] std::vector<Round> plan_rounds(const CopyPlan& plan, const PartBudget& budget);

}  // namespace shardkit
