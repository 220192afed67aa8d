/// Comparing two checkpoints, by their plans or by their values.
#pragma once

#include <vector>

#include "lib/model/checkpoint.hpp"
#include "shardkit/compare.hpp"

namespace shardkit {

/// Two objects, or two tensors of one shape whose dtypes can be compared.
struct EntryPair {
  const Entry* a = nullptr;
  const Entry* b = nullptr;
};

struct LargestError {
  double size = 0;
  int64_t position = 0;  ///< Row-major.

  void consider(const LargestError& other) {
    if (other.size > size || (other.size == size && other.position < position)) *this = other;
  }
};

struct ValueErrors {
  int64_t differing = 0;
  /// Infinite where only one side is finite; 0 where only the bits differ, as those of 0 and -0.
  LargestError absolute{.size = -1};
  LargestError relative{.size = -1};
  /// B's chunks in which nothing differs.
  std::vector<uint32_t> unchanged_chunks;
};

struct DetailedDifference : Difference {
  const Entry* in_b = nullptr;
  std::optional<ValueErrors> errors;
};

struct Comparison {
  std::vector<DetailedDifference> differences;  ///< In natural order of keys.
  int64_t compared_keys = 0;
  /// Of plans: the ranks whose plans differ, and the bytes that get another owner.
  std::vector<int64_t> changed_ranks;
  int64_t moved_bytes = 0;
  /// Of values: B's files in which nothing changed, although tensors in them did.
  std::vector<std::string> stale_files;
};

/// Throws DamagedError if what is to be compared cannot be read.
[[nodiscard]] Comparison run_comparison(const Checkpoint& a, const Checkpoint& b,
                                        const CompareOptions& options, const Runtime& runtime);

[[nodiscard]] std::string_view to_string(DifferenceKind kind);

}  // namespace shardkit
