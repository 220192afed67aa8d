#include "formats/dcp/placed_records.hpp"

#include <algorithm>
#include <numeric>

namespace shardkit::dcp {
namespace {

/// The chunks of one entry by their offsets, for the records whose hints do not lead to theirs.
class ChunksByOffsets {
 public:
  explicit ChunksByOffsets(const BoxList& boxes) : boxes_(boxes), order_(boxes.size()) {
    std::iota(order_.begin(), order_.end(), 0);
    std::sort(order_.begin(), order_.end(),
              [&](uint32_t a, uint32_t b) { return box_less(boxes[a], boxes[b]); });
  }

  /// The largest of the chunks at `offsets`.
  [[nodiscard]] std::optional<uint32_t> find(Dims offsets) const {
    const auto past = std::partition_point(order_.begin(), order_.end(), [&](uint32_t index) {
      const Dims other = boxes_[index].offsets();
      return !std::lexicographical_compare(offsets.begin(), offsets.end(), other.begin(),
                                           other.end());
    });
    if (past == order_.begin()) return std::nullopt;
    const uint32_t last = *std::prev(past);
    if (!same_dims(boxes_[last].offsets(), offsets)) return std::nullopt;
    return last;
  }

  /// PyTorch's reader cannot tell chunks at the same offsets apart, so they get the same record.
  void share_records(Entry& entry) const {
    const std::vector<Chunk>& chunks = entry.chunks();
    for (size_t begin = 0, end = 0; begin < order_.size(); begin = end) {
      Chunk stored;
      for (; end < order_.size() &&
             same_dims(boxes_[order_[end]].offsets(), boxes_[order_[begin]].offsets());
           ++end) {
        if (chunks[order_[end]].record != kNone) stored = chunks[order_[end]];
      }
      if (end - begin == 1) continue;
      for (size_t i = begin; i < end; ++i) {
        entry.place_copy(order_[i],
                         boxes_[order_[i]].empty() ? Chunk{.rank = stored.rank} : stored);
      }
    }
  }

 private:
  const BoxList& boxes_;
  std::vector<uint32_t> order_;
};

}  // namespace

void attach_records(Entry& entry, const std::vector<PlacedRecord>& records, const IndexRows& rows) {
  std::optional<ChunksByOffsets> sorted;
  const auto by_offsets = [&]() -> const ChunksByOffsets& {
    if (!sorted) sorted.emplace(entry.boxes());
    return *sorted;
  };
  for (const PlacedRecord& placed : records) {
    const Dims offsets = rows.numbers(placed.offsets);
    const bool hint_holds = placed.hint >= 0 && placed.hint < std::ssize(entry.chunks()) &&
                            same_dims(entry.boxes()[placed.hint].offsets(), offsets);
    std::optional<uint32_t> chunk = 0;  // An object has only one.
    if (entry.is_tensor) {
      chunk = hint_holds ? static_cast<uint32_t>(placed.hint) : by_offsets().find(offsets);
    }
    if (chunk) entry.place_copy(*chunk, {.rank = placed.rank, .record = placed.record});
  }
  if (std::any_of(entry.chunks().begin(), entry.chunks().end(),
                  [](const Chunk& chunk) { return chunk.record == kNone; })) {
    by_offsets().share_records(entry);
  }
}

}  // namespace shardkit::dcp
