#include "lib/copy/copy_plan.hpp"

#include <algorithm>
#include <set>

#include "lib/base/text.hpp"

namespace shardkit {

const CopyItem& CopyPlan::item_of(size_t slot) const {
  return *std::partition_point(items.begin(), items.end(), [&](const CopyItem& item) {
    return item.first_slot + item.slot_count() <= slot;
  });
}

void CopyPlan::add_side_files(std::vector<DataFile> side_files) {
  std::set<std::string> taken;
  for (const OutputFile& file : files) taken.insert(file.name);
  for (DataFile& file : side_files) {
    if (taken.contains(file.name)) {
      throw_cannot_run("the side file {} has the name of an output file", quote(file.name));
    }
    append(add_file(std::move(file.name)), std::move(file.content));
  }
}

std::vector<ByteRange> planned_ranges(const CopyPlan& plan) {
  std::vector<ByteRange> ranges;
  ranges.reserve(plan.slots.size());
  for (const Slot& slot : plan.slots) ranges.push_back(slot.framed());
  return ranges;
}

}  // namespace shardkit
