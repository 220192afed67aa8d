#include "lib/copy/output_ranges.hpp"

#include <algorithm>
#include <set>

#include "lib/base/limits.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit {
namespace {

using Numbers = std::vector<size_t>;

/// The numbers in `by_file` that reach into `ranges`. `range_of` tells where each lies.
template <class RangeOf>
Numbers numbers_within(const OutputRanges& ranges, const std::vector<Numbers>& by_file,
                       const RangeOf& range_of) {
  Numbers found;
  for (const auto& [file, range] : ranges) {
    const Numbers& numbers = by_file[file];
    const int64_t begin = range.offset;
    auto next = std::partition_point(numbers.begin(), numbers.end(), [&](size_t number) {
      return range_of(number).offset + range_of(number).length <= begin;
    });
    for (; next != numbers.end() && range_of(*next).offset < begin + range.length; ++next) {
      found.push_back(*next);
    }
  }
  return found;
}

Box bounds_of(std::span<const Box> boxes) {
  Box bounds = boxes[0];
  for (size_t dim = 0; dim < bounds.sizes.size(); ++dim) {
    int64_t end = 0;
    for (const Box& box : boxes) {
      bounds.offsets[dim] = std::min(bounds.offsets[dim], box.offsets[dim]);
      end = std::max(end, box.offsets[dim] + box.sizes[dim]);
    }
    bounds.sizes[dim] = end - bounds.offsets[dim];
  }
  return bounds;
}

/// Boxes that share rows become one, and the others stay apart. All of them lie in one slice of the
/// dims before `dim`.
void join_side_by_side(std::span<Box> boxes, size_t dim, std::vector<Box>& joined) {
  if (dim == boxes[0].sizes.size()) return joined.push_back(boxes[0]);
  std::sort(boxes.begin(), boxes.end(),
            [&](const Box& a, const Box& b) { return a.offsets[dim] < b.offsets[dim]; });
  for (size_t first = 0, end = 0; first < boxes.size(); first = end) {
    int64_t reach = boxes[first].offsets[dim] + 1;
    for (; end < boxes.size() && boxes[end].offsets[dim] < reach; ++end) {
      reach = std::max(reach, boxes[end].offsets[dim] + boxes[end].sizes[dim]);
    }
    const std::span<Box> group = boxes.subspan(first, end - first);
    if (reach - group[0].offsets[dim] == 1) {
      join_side_by_side(group, dim + 1, joined);
    } else {
      joined.push_back(bounds_of(group));
    }
  }
}

}  // namespace

ByteRange clip(const OutputRanges* ranges, uint32_t file, ByteRange range) {
  if (ranges == nullptr) return range;
  const auto found = ranges->find(file);
  if (found == ranges->end()) return {range.offset, 0};
  const int64_t end = range.offset + range.length;
  const int64_t first = std::clamp(found->second.offset, range.offset, end);
  const int64_t last = std::clamp(found->second.offset + found->second.length, first, end);
  return {first, last - first};
}

void write_within(const OutputRanges& ranges, uint32_t file, int64_t offset, std::string_view bytes,
                  Writable& files) {
  const ByteRange kept = clip(&ranges, file, {offset, std::ssize(bytes)});
  if (kept.length == 0) return;
  files.write_bytes(file, kept.offset, bytes.substr(kept.offset - offset, kept.length));
}

bool holds_item(const OutputRanges& ranges, const CopyPlan& plan, const CopyItem& item) {
  const auto slots = std::span(plan.slots).subspan(item.first_slot, item.slot_count());
  return std::ranges::all_of(slots, [&](const Slot& slot) {
    return clip(&ranges, slot.file, slot.data).length == slot.data.length;
  });
}

std::vector<Box> regions_for(const OutputRanges& ranges, const CopyPlan& plan,
                             const CopyItem& item) {
  const int64_t width = element_bytes(item.dtype);
  std::vector<Box> needed;
  for (size_t index = 0; index < item.boxes.size(); ++index) {
    const Slot& slot = plan.slots[item.first_slot + index];
    const ByteRange bytes = clip(&ranges, slot.file, slot.data);
    if (bytes.length == 0) continue;
    const BoxView target = item.boxes[index];
    const int64_t begin = bytes.offset - slot.data.offset;
    for (Box& box : boxes_of_flat_range(target.sizes(), begin / width,
                                        ceil_div(begin + bytes.length, width))) {
      for (size_t dim = 0; dim < target.ndim(); ++dim) box.offsets[dim] += target.begin(dim);
      needed.push_back(std::move(box));
    }
  }
  std::vector<Box> regions;
  if (!needed.empty()) join_side_by_side(needed, 0, regions);
  return regions;
}

PlanIndex::PlanIndex(const CopyPlan& plan)
    : plan_(plan), slots_(plan.files.size()), attachments_(plan.files.size()) {
  for (size_t number = 0; number < plan.slots.size(); ++number) {
    const Slot& slot = plan.slots[number];
    if (slot.framed().length > 0) slots_[slot.file].push_back(number);
  }
  for (Numbers& numbers : slots_) {
    std::ranges::sort(numbers, {}, [&](size_t slot) { return plan.slots[slot].framed().offset; });
  }
  for (size_t number = 0; number < plan.attachments.size(); ++number) {
    const Attachment& attachment = plan.attachments[number];
    if (attachment.content->size() > 0) attachments_[attachment.file].push_back(number);
  }
}

std::vector<const CopyItem*> PlanIndex::items_in(const OutputRanges& ranges) const {
  std::set<const CopyItem*> items;
  const auto range_of = [&](size_t slot) { return plan_.slots[slot].framed(); };
  for (const size_t slot : numbers_within(ranges, slots_, range_of)) {
    items.insert(&plan_.item_of(slot));
  }
  return {items.begin(), items.end()};
}

std::vector<size_t> PlanIndex::attachments_in(const OutputRanges& ranges) const {
  return numbers_within(ranges, attachments_, [&](size_t number) {
    const Attachment& attachment = plan_.attachments[number];
    return ByteRange{attachment.offset, attachment.content->size()};
  });
}

}  // namespace shardkit
