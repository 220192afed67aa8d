/// How two checkpoints differ.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardkit/checkpoint.hpp"

namespace shardkit {

/// Values are equal if |a - b| <= absolute + relative * |b|, or if both are NaN.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

struct CompareOptions {
  /// Compare contents, whatever the sharding or format, in place of boxes and their owners.
  bool values = false;
  /// Without a tolerance, values must be equal to the bit. With one, dtypes may differ too.
  std::optional<Tolerance> tolerance;
};

struct LargestError {
  /// The size is infinite where only one side is finite. It is 0 where only the bits differ, as
  /// those of 0 and -0 do.
  double size = 0;
  Shape at;  ///< The index of the element.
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
  /// The number of places that differ and hold NaN or an infinity on either side.
  std::int64_t non_finite = 0;

  Change& operator+=(const Change& other);

  /// |b - a| / |a|. It is infinite if `non_finite` is not 0, or if only B is other than zero.
  [[nodiscard]] double relative_l2() const;
  /// The cosine of the angle between A and B; nothing if either side is all zeros.
  [[nodiscard]] std::optional<double> cosine() const;
};

struct NonFiniteCount {
  std::int64_t nans = 0;
  std::int64_t infinities = 0;
};

struct NumericDifference {
  std::int64_t differing = 0;  ///< The number of elements that differ.
  LargestError absolute;       ///< |a - b|
  LargestError relative;       ///< |a - b| / |b|
  /// The chunks of B in which nothing differs. B has `chunk_count` in all.
  std::vector<OwnedBox> unchanged_chunks;
  std::int64_t chunk_count = 0;
  /// The change of all the tensor's numbers, including those within the tolerance.
  Change change = {};
  NonFiniteCount non_finite_in_a = {};
  NonFiniteCount non_finite_in_b = {};
};

enum class DifferenceKind : std::uint8_t { added, removed, dtype, shape, layout, values };

/// The enumerator's own name, such as "added".
[[nodiscard]] std::string_view to_string(DifferenceKind kind);

struct Difference {
  std::string key;
  DifferenceKind kind = DifferenceKind::values;
  std::string message;  ///< For people; the wording may change.
  /// Set for a tensor whose elements differ.
  std::optional<NumericDifference> numbers = {};
  std::string part = {};  ///< The PartInfo::name that the part has in A.
};

/// A report is also a range of its differences, and so is empty if the checkpoints are equal.
struct DiffReport {
  std::vector<Difference> differences;  ///< Part by part, in natural order of keys.
  std::int64_t compared_keys = 0;
  std::int64_t compared_parts = 0;
  /// Where layouts are compared: the ranks whose plans differ, and the bytes that get another
  /// owner.
  std::vector<std::int64_t> changed_ranks;
  std::int64_t moved_bytes = 0;
  /// Where values are compared: B's files in which nothing changed, although the rest of their
  /// tensors did; and the change of all floating tensors but scalars, equal ones too.
  std::vector<std::string> stale_files;
  Change change = {};
  /// Warnings, such as of a part that only one side has, or of a glob that matched nothing on
  /// either side.
  std::vector<Finding> warnings;

  [[nodiscard]] bool empty() const { return differences.empty(); }
  [[nodiscard]] std::size_t size() const { return differences.size(); }
  [[nodiscard]] auto begin() const { return differences.begin(); }
  [[nodiscard]] auto end() const { return differences.end(); }
  [[nodiscard]] const Difference& operator[](std::size_t i) const { return differences[i]; }
};

/// Compares the parts that match. A key that only `b` has is `added`. An option that both were
/// opened with need apply to only one, so that a checkpoint with flat parameters can be held
/// against its own export. Throws Error if no parts match.
[[nodiscard]] DiffReport compare(const Checkpoint& a, const Checkpoint& b,
                                 const CompareOptions& options = {},
                                 const Resources& resources = {});

/// Puts the tensors with new NaN or infinities first, and then the others by Change::relative_l2().
/// Differences that have no numbers come last. Equals keep their order.
void rank_by_change(std::vector<Difference>& differences);

}  // namespace shardkit
