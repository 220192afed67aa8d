/// Which of two steps' other files stand for each other.
#pragma once

#include <span>
#include <vector>

#include "lib/inventory/matching.hpp"
#include "shardkit/inspect.hpp"

namespace shardkit {

struct FilePair {
  const OtherFile* a = nullptr;  ///< Null if only B has the file.
  const OtherFile* b = nullptr;  ///< Null if only A has the file.
  /// Set for a lone file of a rank that the job on the other side does not have.
  bool is_of_further_rank = false;

  [[nodiscard]] const OtherFile& either() const { return a != nullptr ? *a : *b; }
};

/// Each file is in one pair of the result. Files match by their names in the step, or else by
/// those beside matching `parts`. The ranks' own files of matching parts match rank by rank, since
/// their names may hold the number of ranks.
[[nodiscard]] std::vector<FilePair> match_files(std::span<const OtherFile> of_a,
                                                std::span<const OtherFile> of_b,
                                                std::span<const PartPair> parts);

}  // namespace shardkit
