#include "lib/read/sequential_groups.hpp"

#include <algorithm>
#include <map>
#include <optional>

namespace shardkit {
namespace {

/// Sets of records, each of which is known by its least member.
class RecordSets {
 public:
  uint32_t least_with(uint32_t record) {
    uint32_t least = record;
    while (links_.contains(least)) least = links_[least];
    if (least != record) links_[record] = least;
    return least;
  }

  void join(uint32_t a, uint32_t b) {
    a = least_with(a);
    b = least_with(b);
    if (a != b) links_[std::max(a, b)] = std::min(a, b);
  }

 private:
  std::map<uint32_t, uint32_t> links_;  ///< From a record to a lesser one of its set.
};

/// Where an item's data starts.
struct ItemStart {
  uint32_t record = 0;
  int64_t offset = 0;
  size_t item = 0;
};

bool has_sequential_files(const StateDict& state_dict) {
  for (uint32_t number = 0; number < state_dict.file_count(); ++number) {
    if (state_dict.file(number).is_sequential()) return true;
  }
  return false;
}

}  // namespace

std::vector<std::vector<size_t>> group_by_sequential_records(const StateDict& state_dict,
                                                             std::span<const WalkItem> items) {
  if (!has_sequential_files(state_dict)) return {};
  RecordSets sets;
  std::vector<ItemStart> starts;
  for (size_t item = 0; item < items.size(); ++item) {
    std::optional<ItemStart> start;
    for (const Entry* entry : state_dict.with_inputs({items[item].entry, 1})) {
      for (const Chunk& chunk : entry->chunks()) {
        if (!state_dict.is_sequential(chunk.record)) continue;
        const int64_t element = chunk.view == kNone ? 0 : state_dict.own_view(chunk).offset;
        if (!start) start = ItemStart{chunk.record, element, item};
        sets.join(start->record, chunk.record);
      }
    }
    if (start) starts.push_back(*start);
  }
  std::ranges::stable_sort(
      starts, {}, [](const ItemStart& start) { return std::pair(start.record, start.offset); });

  std::map<uint32_t, std::vector<size_t>> by_set;
  for (const ItemStart& start : starts) by_set[sets.least_with(start.record)].push_back(start.item);
  std::vector<std::vector<size_t>> groups;
  groups.reserve(by_set.size());
  for (auto& [least, group] : by_set) groups.push_back(std::move(group));
  return groups;
}

}  // namespace shardkit
