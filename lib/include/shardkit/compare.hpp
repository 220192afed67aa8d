/// How two checkpoints differ.
#pragma once

#include <memory>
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

/// By default the layouts are compared, and then the values if the layouts are equal and neither
/// side is a plan.
struct CompareOptions {
  /// Compare contents, whatever the sharding or format, in place of boxes and their owners.
  bool values = false;
  /// Without a tolerance, values must be equal to the bit. With one, dtypes may differ too.
  std::optional<Tolerance> tolerance;
  /// Compare only the layouts, which takes only the indexes.
  bool metadata_only = false;
  /// Only warn of a part or a file that one side lacks, or that saved digests do not cover.
  bool allow_partial = false;
};

/// The document that `shardkit inspect --digest --json` printed. It stands for a checkpoint that is
/// out of reach.
class SavedDigests;

/// Returns null if `path` is no document of `inspect`, and throws Error if it is one that cannot be
/// used. Of the options, only those that select, copy and rename keys apply to it.
[[nodiscard]] std::shared_ptr<const SavedDigests> open_digests(const std::string& path,
                                                               const OpenOptions& options = {});

/// One side of a comparison. It refers to what it is made from.
struct Compared {
  // These are implicit, so that compare() takes either kind as it is.
  Compared(const Checkpoint& side) : checkpoint(&side) {}
  Compared(const SavedDigests& side) : digests(&side) {}

  const Checkpoint* checkpoint = nullptr;
  const SavedDigests* digests = nullptr;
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

enum class DifferenceKind : std::uint8_t {
  added,
  removed,
  dtype,
  shape,
  layout,
  values,
  replicas,  ///< The values that are read are equal, but the copies of other ranks are not.
  bytes,     ///< A file that is compared as a whole differs.
};

/// The enumerator's own name, such as "added".
[[nodiscard]] std::string_view to_string(DifferenceKind kind);

struct Difference {
  std::string key = {};  ///< Empty if a whole part or a file differs.
  DifferenceKind kind = DifferenceKind::values;
  std::string message;  ///< For people; the wording may change.
  /// Set for a tensor whose elements differ.
  std::optional<NumericDifference> numbers = {};
  /// The PartInfo::name that the part has in A, or in B if A lacks it. A series of per-rank files
  /// has `*` for the rank. It is empty for a file that is in no part.
  std::string part = {};
  std::string file = {};  ///< Set if a file differs: its name in the step.
};

struct SideFileDifference {
  std::string name;
  DifferenceKind kind = DifferenceKind::bytes;  ///< Or `added`, or `removed`.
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
  /// Warnings, such as of a glob that matched nothing on either side.
  std::vector<Finding> warnings;
  bool compared_layouts = false;
  bool compared_values = false;
  /// The files besides side files that proved equal by their bytes, such as ranks' own files.
  std::int64_t compared_files = 0;
  /// The side files that differ, which does not make the checkpoints unequal. Where values are not
  /// compared, only their names and sizes are.
  std::vector<SideFileDifference> side_files = {};

  [[nodiscard]] bool empty() const { return differences.empty(); }
  [[nodiscard]] std::size_t size() const { return differences.size(); }
  [[nodiscard]] auto begin() const { return differences.begin(); }
  [[nodiscard]] auto end() const { return differences.end(); }
  [[nodiscard]] const Difference& operator[](std::size_t i) const { return differences[i]; }
};

/// Compares every part and replica, and the bytes of the files that may hold values under no key.
/// What only `b` has is `added`. If a side was opened as a model, only the weights are compared. An
/// option that both were opened with need apply to only one, so that a checkpoint with flat
/// parameters can be held against its own export. Throws Error if no parts match, or if nothing
/// differs but something could not be compared.
[[nodiscard]] DiffReport compare(const Compared& a, const Compared& b,
                                 const CompareOptions& options = {},
                                 const Resources& resources = {});

/// Puts the tensors with new NaN or infinities first, and then the others by Change::relative_l2().
/// Differences that have no numbers come last. Equals keep their order.
void rank_by_change(std::vector<Difference>& differences);

}  // namespace shardkit
