/// Carrying out a CopyPlan on an object store, whose files take only whole upload parts.
///
/// plan_rounds() cuts the plan into rounds of whole parts. The Copier that fills local files fills
/// each round's ranges, and UploadBuffers sends a part as soon as it is full.
#pragma once

#include <vector>

#include "lib/copy/engine.hpp"
#include "lib/copy/output_ranges.hpp"
#include "lib/io/sink.hpp"

namespace shardkit {

/// How large the upload parts of a plan are, and how many are held at once.
struct UploadBudget {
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
[[nodiscard]] UploadBudget make_upload_budget(const CopyPlan& plan, UploadLimits limits,
                                              bool wants_long_rounds);

/// Whole upload parts that are filled at once.
struct Round {
  OutputRanges ranges;
  /// The rounds of a group follow each other, and go through the same files from start to end.
  size_t group = 0;
  int64_t bytes = 0;
  int64_t parts = 0;
};

/// Cuts the files that have a planned size into rounds. Each round takes the same fraction of each
/// file of its group, so that it meets about the same rows of the same tensors in all.
[[nodiscard]] std::vector<Round> plan_rounds(const CopyPlan& plan, const UploadBudget& budget);

/// Collective. Carries out a plan for files that take only whole parts, in bounded space.
///
/// Each member fills some rounds of parts by itself. A part that still lacks a CRC when its room is
/// needed is given up, and filled again once all CRCs are known.
CopyOutcome copy_in_upload_parts(Source& source, const CopyPlan& plan, UploadFiles& files);

}  // namespace shardkit
