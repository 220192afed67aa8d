/// Parts of an output that are filled by themselves, and what the source must give for each.
#pragma once

#include <map>
#include <vector>

#include "lib/copy/copy_plan.hpp"

namespace shardkit {

/// One range of bytes in each of some files. Where it is a pointer, null stands for everything.
using Portion = std::map<uint32_t, ByteRange>;

/// What the portion has of a range of a file. It may be empty.
[[nodiscard]] ByteRange clip(const Portion* portion, uint32_t file, ByteRange range);

/// Writes what the portion has of `bytes`.
void write_within(const Portion& portion, uint32_t file, int64_t offset, std::string_view bytes,
                  Writable& files);

/// Whether the portion has all the data of the item's slots.
[[nodiscard]] bool holds_item(const Portion& portion, const CopyPlan& plan, const CopyItem& item);

/// Boxes that do not overlap, and have all the elements that the portion needs of an item. They
/// take in some others too, where that joins short runs of the source.
[[nodiscard]] std::vector<Box> regions_for(const Portion& portion, const CopyPlan& plan,
                                           const CopyItem& item);

/// Finds what lies in a portion of a plan, which must outlive it.
class PlanIndex {
 public:
  explicit PlanIndex(const CopyPlan& plan);

  /// The items that have a slot or a frame in the portion, in the plan's order.
  [[nodiscard]] std::vector<const CopyItem*> items_in(const Portion& portion) const;
  [[nodiscard]] std::vector<size_t> attachments_in(const Portion& portion) const;

 private:
  const CopyPlan& plan_;
  // For each file, the numbers of its non-empty slots and attachments, in the order in which they
  // lie.
  std::vector<std::vector<size_t>> slots_;
  std::vector<std::vector<size_t>> attachments_;
};

}  // namespace shardkit
