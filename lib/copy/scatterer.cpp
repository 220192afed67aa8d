#include "lib/copy/scatterer.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"
#include "lib/geometry/strided.hpp"

namespace shardkit {

void WriteQueue::add(uint32_t file, int64_t offset, std::string_view bytes) {
  if (bytes.empty()) return;
  writes_.push_back({file, offset, bytes});
  // Counted twice, since a vector that grows by doubling can have twice the room that it uses.
  used_bytes_ += 2 * sizeof(Write);
  if (used_bytes_ > memory_bytes_) flush();
}

void WriteQueue::add_owned(uint32_t file, int64_t offset, std::string bytes) {
  used_bytes_ += static_cast<int64_t>(bytes.capacity());
  add(file, offset, owned_.emplace_back(std::move(bytes)));
}

size_t WriteQueue::end_of_run(size_t first) const {
  const uint32_t file = writes_[first].file;
  int64_t next_offset = writes_[first].offset;
  size_t end = first;
  while (end < writes_.size() && writes_[end].file == file && writes_[end].offset == next_offset) {
    next_offset += std::ssize(writes_[end].bytes);
    ++end;
  }
  return end;
}

void WriteQueue::write_run(size_t first) const {
  std::vector<std::string_view> parts;
  for (size_t i = first, end = end_of_run(first); i < end; ++i) parts.push_back(writes_[i].bytes);
  files_.write(writes_[first].file, writes_[first].offset, parts);
}

void WriteQueue::flush() {
  std::sort(writes_.begin(), writes_.end(), [](const Write& a, const Write& b) {
    return std::tie(a.file, a.offset) < std::tie(b.file, b.offset);
  });
  std::vector<size_t> runs;
  for (size_t first = 0; first < writes_.size(); first = end_of_run(first)) runs.push_back(first);
  // A file that another thread is writing is left for last, by when it is usually free.
  const RequestPolicy policy = files_.requests();
  std::vector<char> is_put_off(runs.size());
  policy.for_each(runs.size(), [&](size_t run) {
    is_put_off[run] = char{files_.is_busy(writes_[runs[run]].file)};
    if (is_put_off[run] == 0) write_run(runs[run]);
  });
  for (size_t run = 0; run < runs.size(); ++run) {
    if (is_put_off[run] != 0) write_run(runs[run]);
  }
  writes_.clear();
  owned_.clear();
  used_bytes_ = 0;
}

Scatterer::Scatterer(const CopyPlan& plan, const OutputRanges* ranges, const Budget& budget,
                     OutputSums& sums, Writable& files)
    : plan_(plan),
      ranges_(ranges),
      sums_(sums),
      queue_(files, budget.band_bytes / 4),
      cast_(budget.band_bytes),
      packed_(budget.band_bytes) {}

template <class Visit>
void Scatterer::for_each_run(const Crossing& crossing, const Visit& visit) const {
  const BoxView target = crossing.item.boxes[crossing.index];
  const Slot& slot = plan_.slots[crossing.item.first_slot + crossing.index];
  const Shape strides = row_major_strides(target.sizes());
  const int64_t width = element_bytes(crossing.item.dtype);
  const int64_t run = run_length(crossing.box, target);
  for (int64_t done = 0, count = volume(crossing.box.sizes); done < count; done += run) {
    const int64_t offset =
        slot.data.offset + offset_in(target, strides, position_in(crossing.box, done)) * width;
    const ByteRange kept = clip(ranges_, slot.file, {offset, run * width});
    if (kept.length > 0) visit(Run{done * width + kept.offset - offset, kept});
  }
}

void Scatterer::take(const CopyItem& item, const Tile& tile) {
  if (indexed_ != &item) {
    index_.emplace(item.boxes);
    indexed_ = &item;
  }
  const int64_t width = element_bytes(item.dtype);
  const char* elements = tile.elements.data();
  CastLosses losses;
  if (item.dtype != item.entry->dtype) {
    char* out = cast_.take(volume(tile.box.sizes()) * width);
    losses = cast_elements(item.entry->dtype, tile.elements, item.dtype, out);
    elements = out;
  }
  if (losses.overflows > 0 && plan_.on_overflow) plan_.on_overflow(item);
  const bool has_losses = losses.overflows > 0 || losses.underflows > 0;
  if (has_losses && ranges_ == nullptr) sums_.add_losses(item, losses);

  for (const uint32_t index : index_->find(tile.box)) {
    const Slot& slot = plan_.slots[item.first_slot + index];
    const Crossing crossing{item, index, intersection(item.boxes[index], tile.box)};
    if (volume(crossing.box.sizes) == 0 || clip(ranges_, slot.file, slot.data).length == 0) {
      continue;
    }
    if (has_losses && ranges_ != nullptr) count_losses(crossing, tile);
    queue_crossing(crossing, pack(crossing.box, tile, elements, width), tile.crcs);
  }
}

void Scatterer::flush() {
  queue_.flush();
  cast_.clear();
  packed_.clear();
}

/// The part `box` of a tile's `elements`, row by row.
const char* Scatterer::pack(const Box& box, const Tile& tile, const char* elements, int64_t width) {
  const Shape strides = row_major_strides(tile.box.sizes());
  const char* from = elements + offset_in(tile.box, strides, box.offsets) * width;
  const int64_t count = volume(box.sizes);
  if (run_length(box, tile.box) == count) return from;
  // The arena can fill up, since elements that lie in several boxes are packed once for each.
  if (!packed_.fits(count * width)) {
    queue_.flush();
    packed_.clear();
  }
  char* to = packed_.take(count * width);
  copy_strided(to, row_major_strides(box.sizes), from, strides, box.sizes, width);
  return to;
}

void Scatterer::queue_crossing(const Crossing& crossing, const char* elements, KnownCrcs& known) {
  const size_t number = crossing.item.first_slot + crossing.index;
  const Slot& slot = plan_.slots[number];
  for_each_run(crossing, [&](const Run& run) {
    const std::string_view bytes(elements + run.offset_in_crossing, run.in_file.length);
    queue_.add(slot.file, run.in_file.offset, bytes);
    if (!plan_.frame || sums_.crc(number)) return;
    // Whoever brings a slot's last part knows its CRC, and so writes its frame.
    const std::optional<uint32_t> crc = sums_.add_part(
        number, {run.in_file.offset - slot.data.offset, run.in_file.length}, known.recall(bytes));
    if (crc && ranges_ == nullptr) queue_frame(plan_, crossing.item, crossing.index, *crc, queue_);
  });
}

/// The tiles of different rounds overlap, so an element counts only where its first byte is first
/// written, in the first of the slots that are copies of each other.
void Scatterer::count_losses(const Crossing& crossing, const Tile& tile) {
  const CopyItem& item = crossing.item;
  const auto is_earlier_copy = [&](uint32_t other) {
    return other < crossing.index && same_box(item.boxes[other], item.boxes[crossing.index]);
  };
  if (std::ranges::any_of(index_->find(crossing.box), is_earlier_copy)) return;
  const int64_t width = element_bytes(item.dtype);
  const int64_t stored_width = element_bytes(item.entry->dtype);
  const char* stored = pack(crossing.box, tile, tile.elements.data(), stored_width);
  std::string cast_again;
  CastLosses losses;
  for_each_run(crossing, [&](const Run& run) {
    if (sums_.crc(item.first_slot + crossing.index)) return;
    const int64_t first = ceil_div(run.offset_in_crossing, width);
    const int64_t count = ceil_div(run.offset_in_crossing + run.in_file.length, width) - first;
    cast_again.resize(count * width);
    losses += cast_elements(item.entry->dtype,
                            std::string_view(stored + first * stored_width, count * stored_width),
                            item.dtype, cast_again.data());
  });
  sums_.add_losses(item, losses);
}

void queue_frame(const CopyPlan& plan, const CopyItem& item, size_t index, uint32_t crc,
                 WriteQueue& queue) {
  const Slot& slot = plan.slots[item.first_slot + index];
  Frame frame = plan.frame(item, index, crc);
  if (frame.head.size() != slot.head_bytes || frame.tail.size() != slot.tail_bytes) {
    throw std::logic_error("a frame is not the size that was planned");
  }
  queue.add_owned(slot.file, slot.framed().offset, std::move(frame.head));
  queue.add_owned(slot.file, slot.data.offset + slot.data.length, std::move(frame.tail));
}

}  // namespace shardkit
