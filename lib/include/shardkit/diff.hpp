/// How two checkpoints differ, with the numbers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/compare.hpp"

namespace shardkit {

struct LargestError {
  /// Infinite where only one side is finite; 0 where only the bits differ, as those of 0 and -0.
  double size = 0;
  Shape at;
};

struct OwnedBox {
  Box box;
  int rank = 0;
};

/// How much some numbers changed from A to B. The sums cover the places where both are finite.
struct Change {
  double a_squares = 0;
  double b_squares = 0;
  double difference_squares = 0;
  double products = 0;
  /// The places that differ and hold NaN or an infinity on either side.
  std::int64_t non_finite = 0;

  Change& operator+=(const Change& other);

  /// |b - a| / |a|. It is infinite if `non_finite` is not 0, or if only B is other than zero.
  [[nodiscard]] double relative_l2() const;
  /// Nothing if either side is all zeros.
  [[nodiscard]] std::optional<double> cosine() const;
};

struct NonFiniteCount {
  std::int64_t nans = 0;
  std::int64_t infinities = 0;
};

struct NumericDifference {
  std::int64_t differing = 0;  ///< Elements.
  LargestError absolute;       ///< |a - b|
  LargestError relative;       ///< |a - b| / |b|
  /// Of B's `chunk_count` chunks, those in which nothing differs.
  std::vector<OwnedBox> unchanged_chunks;
  std::int64_t chunk_count = 0;
  /// Of all its numbers, also those within the tolerance.
  Change change = {};
  NonFiniteCount non_finite_in_a = {};
  NonFiniteCount non_finite_in_b = {};
};

struct DetailedDifference : Difference {
  /// For a tensor whose elements differ.
  std::optional<NumericDifference> numbers;
  /// From diff_steps(): the PartInfo::name that the part has in A.
  std::string part;
};

struct DiffReport {
  std::vector<DetailedDifference> differences;  ///< In natural order of keys.
  std::int64_t compared_keys = 0;
  /// Of layouts: the ranks whose plans differ, and the bytes that get another owner.
  std::vector<std::int64_t> changed_ranks;
  std::int64_t moved_bytes = 0;
  /// Of values: B's files in which nothing changed, although the rest of their tensors did.
  std::vector<std::string> stale_files;
  /// Of values: that of all floating tensors that were compared, equal ones too, but not scalars.
  Change change = {};
};

/// As compare(), with all that the comparison learnt.
[[nodiscard]] DiffReport diff(const Checkpoint& a, const Checkpoint& b,
                              const CompareOptions& options = {}, const Resources& resources = {});

struct StepDiffReport : DiffReport {
  std::int64_t compared_parts = 0;
  /// Such as for a part that only one side has, or a glob that matched nothing on either side.
  std::vector<Finding> warnings;
};

/// Compares the matching parts of two steps, which are both opened with `open_options`; the
/// differences come part by part. `flat_params` applies only to a side that has flat parameters, so
/// that a checkpoint can be held against its own export. Throws Error if no parts match.
[[nodiscard]] StepDiffReport diff_steps(const std::string& a, const std::string& b,
                                        const OpenOptions& open_options = {},
                                        const CompareOptions& options = {},
                                        const Resources& resources = {});

/// Puts the tensors with new NaN or infinities first, and then the others by Change::relative_l2().
/// Differences that have no numbers come last. Equals keep their order.
void rank_by_change(std::vector<DetailedDifference>& differences);

/// The enumerator's own name, such as "added".
[[nodiscard]] std::string_view to_string(DifferenceKind kind);

}  // namespace shardkit
