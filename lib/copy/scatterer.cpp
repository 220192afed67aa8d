#include "lib/copy/scatterer.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"
#include "lib/geometry/strided.hpp"

namespace shardkit {

Scatterer::Scatterer(const CopyPlan& plan, const Portion* portion, const Budget& budget,
                     Tally& tally, Writable& files)
    : plan_(plan),
      portion_(portion),
      tally_(tally),
      queue_(files, budget.band_bytes / 4),
      cast_(budget.band_bytes),
      packed_(budget.band_bytes) {}

template <class Visit>
void Scatterer::for_each_run(const Piece& piece, const Visit& visit) const {
  const BoxView target = piece.item.boxes[piece.index];
  const Slot& slot = plan_.slots[piece.item.first_slot + piece.index];
  const Shape strides = row_major_strides(target.sizes());
  const int64_t width = element_bytes(piece.item.dtype);
  const int64_t run = run_length(piece.box, target);
  for (int64_t done = 0, count = volume(piece.box.sizes); done < count; done += run) {
    const int64_t offset =
        slot.data.offset + offset_in(target, strides, position_in(piece.box, done)) * width;
    const ByteRange kept = clip(portion_, slot.file, {offset, run * width});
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
  const bool has_losses = losses.overflows > 0 || losses.underflows > 0;
  if (has_losses && portion_ == nullptr) tally_.add_losses(item, losses);

  for (const uint32_t index : index_->find(tile.box)) {
    const Slot& slot = plan_.slots[item.first_slot + index];
    const Piece piece{item, index, intersection(item.boxes[index], tile.box)};
    if (volume(piece.box.sizes) == 0 || clip(portion_, slot.file, slot.data).length == 0) continue;
    if (has_losses && portion_ != nullptr) count_losses(piece, tile);
    queue_piece(piece, pack(piece.box, tile, elements, width), tile.crcs);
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

void Scatterer::queue_piece(const Piece& piece, const char* elements, KnownCrcs& known) {
  const size_t number = piece.item.first_slot + piece.index;
  const Slot& slot = plan_.slots[number];
  for_each_run(piece, [&](const Run& run) {
    const std::string_view bytes(elements + run.offset_in_piece, run.in_file.length);
    queue_.add(slot.file, run.in_file.offset, bytes);
    if (!plan_.frame || tally_.crc(number)) return;
    // Whoever brings a slot's last part knows its CRC, and so writes its frame.
    const std::optional<uint32_t> crc = tally_.add_part(
        number, {run.in_file.offset - slot.data.offset, run.in_file.length}, known.recall(bytes));
    if (crc && portion_ == nullptr) queue_frame(plan_, piece.item, piece.index, *crc, queue_);
  });
}

/// The tiles of different portions overlap, so an element counts only where its first byte is
/// first written, in the first of the slots that are copies of each other.
void Scatterer::count_losses(const Piece& piece, const Tile& tile) {
  const CopyItem& item = piece.item;
  const auto is_earlier_copy = [&](uint32_t other) {
    return other < piece.index && same_box(item.boxes[other], item.boxes[piece.index]);
  };
  if (std::ranges::any_of(index_->find(piece.box), is_earlier_copy)) return;
  const int64_t width = element_bytes(item.dtype);
  const int64_t stored_width = element_bytes(item.entry->dtype);
  const char* stored = pack(piece.box, tile, tile.elements.data(), stored_width);
  std::string cast_again;
  CastLosses losses;
  for_each_run(piece, [&](const Run& run) {
    if (tally_.crc(item.first_slot + piece.index)) return;
    const int64_t first = ceil_div(run.offset_in_piece, width);
    const int64_t count = ceil_div(run.offset_in_piece + run.in_file.length, width) - first;
    cast_again.resize(count * width);
    losses += cast_elements(item.entry->dtype,
                            std::string_view(stored + first * stored_width, count * stored_width),
                            item.dtype, cast_again.data());
  });
  tally_.add_losses(item, losses);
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
