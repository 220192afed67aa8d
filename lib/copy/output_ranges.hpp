/// Ranges of an output that are filled by themselves, and what the source must give for them.
#pragma once

#include <map>
#include <vector>

#include "lib/copy/copy_plan.hpp"

namespace shardkit {

/// One range of bytes in each of some files. A null pointer to it stands for the whole output.
using OutputRanges = std::map<uint32_t, ByteRange>;

/// The part of a file's `range` that lies within `ranges`. It may be empty.
[[nodiscard]] ByteRange clip(const OutputRanges* ranges, uint32_t file, ByteRange range);

/// Writes those of `bytes` that lie within `ranges`.
void write_within(const OutputRanges& ranges, uint32_t file, int64_t offset, std::string_view bytes,
                  Writable& files);

/// Whether all the data of the item's slots lies within `ranges`.
[[nodiscard]] bool holds_item(const OutputRanges& ranges, const CopyPlan& plan,
                              const CopyItem& item);

/// Disjoint boxes with all the elements of an item that are needed to fill `ranges`. They take in
/// some other elements too, where that joins short runs of the source.
[[nodiscard]] std::vector<Box> regions_for(const OutputRanges& ranges, const CopyPlan& plan,
                                           const CopyItem& item);

/// Finds the items and attachments of a plan that lie in some ranges. The plan must outlive the
/// index.
class PlanIndex {
 public:
  explicit PlanIndex(const CopyPlan& plan);

  /// The items that have a slot or a frame in `ranges`, in the plan's order.
  [[nodiscard]] std::vector<const CopyItem*> items_in(const OutputRanges& ranges) const;
  [[nodiscard]] std::vector<size_t> attachments_in(const OutputRanges& ranges) const;

 private:
  const CopyPlan& plan_;
  // For each file, the numbers of its non-empty slots and attachments, in the order in which they
  // lie.
  std::vector<std::vector<size_t>> slots_;
  std::vector<std::vector<size_t>> attachments_;
};

}  // namespace shardkit
