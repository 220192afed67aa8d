#include "lib/copy/copier.hpp"

#include <algorithm>

#include "lib/geometry/box_index.hpp"
#include "lib/geometry/strided.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/read/walk.hpp"
#include "lib/support/gather.hpp"

namespace shardkit {
namespace {

int64_t bytes_to_move(const CopyPlan& plan) {
  int64_t total = 0;
  for (const CopyItem& item : plan.items) {
    if (!item.boxes.empty()) total += item.entry->tensor_bytes();
    for (size_t i = 0; i < item.excerpts.size(); ++i) {
      total += plan.slots[item.first_slot + i].data.length;
    }
  }
  for (const Attachment& attachment : plan.attachments) total += attachment.content->size();
  return total;
}

}  // namespace

/// One thread's work on tiles: casts them and cuts them into the slots that they cross.
class Copier::Scatterer {
 public:
  Scatterer(Copier& copier, Writable& files)
      : copier_(copier),
        queue_(files, copier.source_.budget().band_bytes / 4),
        cast_(copier.source_.budget().band_bytes),
        packed_(copier.source_.budget().band_bytes) {}

  void take(const CopyItem& item, const Tile& tile) {
    if (indexed_ != &item) {
      index_.emplace(item.boxes);
      indexed_ = &item;
    }
    const char* elements =
        item.dtype == item.entry->dtype ? tile.elements.data() : cast(item, tile);
    const Shape strides = row_major_strides(tile.box.sizes());
    const int64_t width = element_bytes(item.dtype);
    for (const uint32_t index : index_->find(tile.box)) {
      const Box part = intersection(item.boxes[index], tile.box);
      const int64_t count = volume(part.sizes);
      if (count == 0) continue;
      const char* from = elements + offset_in(tile.box, strides, part.offsets) * width;
      if (run_length(part, tile.box) < count) {
        char* to = room_to_pack(count * width);
        copy_strided(to, row_major_strides(part.sizes), from, strides, part.sizes, width);
        from = to;
      }
      queue_part(item, index, part, from, tile.crcs);
    }
  }

  void flush() {
    queue_.flush();
    cast_.clear();
    packed_.clear();
  }

 private:
  const char* cast(const CopyItem& item, const Tile& tile) {
    char* out = cast_.take(volume(tile.box.sizes()) * element_bytes(item.dtype));
    const CastLosses losses = cast_elements(item.entry->dtype, tile.elements, item.dtype, out);
    const std::lock_guard lock(copier_.losses_mutex_);
    const auto item_number = &item - copier_.plan_.items.data();
    copier_.losses_[item_number] += losses;
    return out;
  }

  /// The arena can fill up, since elements that lie in several boxes are packed once for each.
  char* room_to_pack(int64_t bytes) {
    if (!packed_.fits(bytes)) {
      queue_.flush();
      packed_.clear();
    }
    return packed_.take(bytes);
  }

  /// `elements` holds `part` row by row.
  void queue_part(const CopyItem& item, size_t index, const Box& part, const char* elements,
                  KnownCrcs& known) {
    const BoxView box = item.boxes[index];
    const size_t slot_number = item.first_slot + index;
    const Slot& slot = copier_.plan_.slots[slot_number];
    const Shape strides = row_major_strides(box.sizes());
    const int64_t width = element_bytes(item.dtype);
    const int64_t run = run_length(part, box);
    for (int64_t done = 0, count = volume(part.sizes); done < count; done += run) {
      const int64_t offset = offset_in(box, strides, position_in(part, done)) * width;
      const std::string_view bytes(elements + done * width, run * width);
      queue_.add(slot.file, slot.data.offset + offset, bytes);
      if (!copier_.plan_.frame) continue;
      // Whoever brings a slot's last part knows its CRC, and so writes its frame.
      const std::optional<uint32_t> crc = copier_.ledger_.add(
          {slot_number, slot.data.length}, {offset, run * width}, known.recall(bytes));
      if (crc) copier_.queue_frame(item, index, *crc, queue_);
    }
  }

  Copier& copier_;
  WriteQueue queue_;
  Arena cast_;
  Arena packed_;
  const CopyItem* indexed_ = nullptr;
  std::optional<BoxIndex> index_;
};

Copier::Copier(Source& source, const CopyPlan& plan)
    : source_(source),
      plan_(plan),
      progress_(source.runtime(), bytes_to_move(plan) / source.runtime().team->size()),
      crcs_(plan.slots.size()),
      losses_(plan.items.size()) {}

void Copier::copy_items(size_t begin, size_t end, Writable& files) {
  const std::span<const CopyItem> items = std::span(plan_.items).subspan(begin, end - begin);
  copy_excerpts(items, files);
  copy_boxes(items, files);
  if (plan_.frame) frame_the_rest(items, files);
}

void Copier::copy_boxes(std::span<const CopyItem> items, Writable& files) {
  std::vector<const CopyItem*> walked;
  std::vector<WalkItem> walk;
  for (const CopyItem& item : items) {
    if (item.boxes.empty()) continue;
    walked.push_back(&item);
    walk.push_back({.entry = item.entry,
                    .targets = &item.boxes,
                    .widest_element_bytes = element_bytes(item.dtype)});
  }
  PerWorker<Scatterer> scatterers(source_.budget().workers);
  const auto take = [&](int worker, const Tile& tile) {
    scatterers.get(worker, *this, files).take(*walked[tile.item], tile);
  };
  const auto flush = [&](int worker) { scatterers.get(worker, *this, files).flush(); };
  walk_tensors(source_, walk, {.take = take, .flush = flush}, progress_);
}

void Copier::queue_frame(const CopyItem& item, size_t index, uint32_t crc, WriteQueue& queue) {
  const Slot& slot = plan_.slots[item.first_slot + index];
  Frame frame = plan_.frame(item, index, crc);
  if (frame.head.size() != slot.head_bytes || frame.tail.size() != slot.tail_bytes) {
    throw std::logic_error("a frame is not the size that was planned");
  }
  crcs_[item.first_slot + index] = crc;
  queue.add_owned(slot.file, slot.framed().offset, std::move(frame.head));
  queue.add_owned(slot.file, slot.data.offset + slot.data.length, std::move(frame.tail));
}

/// The leader frames the slots that no one member completed: shared ones, and empty ones.
void Copier::frame_the_rest(std::span<const CopyItem> items, Writable& files) {
  Team& team = *source_.runtime().team;
  const std::vector<CrcLedger::Sum> shared = ledger_.pool(team);
  if (!team.leads()) return;
  WriteQueue queue(files, source_.budget().band_bytes);
  for (const CrcLedger::Sum& sum : shared) {
    const CopyItem& item =
        *std::partition_point(items.begin(), items.end(), [&](const CopyItem& other) {
          return other.first_slot + other.slot_count() <= sum.range.id;
        });
    queue_frame(item, sum.range.id - item.first_slot, sum.crc, queue);
  }
  for (const CopyItem& item : items) {
    for (size_t index = 0; index < item.boxes.size(); ++index) {
      if (item.boxes[index].empty()) queue_frame(item, index, /*crc=*/0, queue);
    }
  }
  queue.flush();
}

void Copier::copy_range(const Readable& from, ByteRange range, uint32_t file, int64_t offset,
                        Buffer& buffer, Writable& files,
                        const std::function<void(std::string_view)>& inspect) {
  for (int64_t done = 0; done < range.length;) {
    const int64_t count = std::min(range.length - done, source_.budget().tile_bytes);
    const std::string_view block = from.peek(range.offset + done, buffer.get(count));
    if (inspect) inspect(block);
    files.write_bytes(file, offset + done, block);
    progress_.advance(count);
    done += count;
  }
}

void Copier::copy_excerpts(std::span<const CopyItem> items, Writable& files) {
  // A task is the excerpts of one record, which is then read and checked once for them all.
  struct Task {
    const CopyItem* item;
    size_t begin;
    size_t end;
  };
  std::vector<Task> tasks;
  std::vector<int64_t> task_bytes;
  for (const CopyItem& item : items) {
    for (size_t i = 0; i < item.excerpts.size(); ++i) {
      if (i == 0 || item.excerpts[i].chunk != item.excerpts[i - 1].chunk) {
        tasks.push_back({.item = &item, .begin = i, .end = i});
        task_bytes.push_back(0);
      }
      ++tasks.back().end;
      task_bytes.back() += plan_.slots[item.first_slot + i].data.length;
    }
  }
  const TaskRange mine = share_of(task_bytes, *source_.runtime().team);
  PerWorker<RecordReader> readers(source_.budget().workers);
  std::vector<Buffer> buffers(source_.budget().workers);
  parallel_for(mine.end - mine.begin, source_.budget().workers, [&](int worker, size_t index) {
    const Task& task = tasks[mine.begin + index];
    const CopyItem& item = *task.item;
    RecordReader& reader = readers.get(worker, source_);
    const auto record = read_whole_record(reader, {item.entry, item.excerpts[task.begin].chunk});
    for (size_t i = task.begin; i < task.end; ++i) {
      const Slot& slot = plan_.slots[item.first_slot + i];
      copy_range(*record, {item.excerpts[i].offset, slot.data.length}, slot.file, slot.data.offset,
                 buffers[worker], files);
    }
    reader.drop_scratch();
  });
}

void Copier::copy_attachment(const Attachment& attachment, Buffer& buffer, Writable& files) {
  const Readable& content = *attachment.content;
  const Provenance* from = attachment.provenance.get();
  if (from == nullptr) {
    copy_range(content, {0, content.size()}, attachment.file, attachment.offset, buffer, files);
    return;
  }
  try {
    uint32_t crc = 0;
    copy_range(content, {0, content.size()}, attachment.file, attachment.offset, buffer, files,
               [&](std::string_view block) { crc = crc_of(block, crc); });
    require_crc(crc, from->stored.crc);
  } catch (const Fault& fault) {
    const ByteRange bytes = from->stored.bytes;
    throw DamagedError(
        {make_finding(fault.code_or(Code::bad_record),
                      {.file = from->file,
                       .message = fmt::format("bytes {} to {}: {}", bytes.offset,
                                              bytes.offset + bytes.length, fault.what())})});
  }
  if (from->record != kNone) source_.set_state(from->record, RecordState::sound);
}

void Copier::copy_attachments(Writable& files) {
  std::vector<int64_t> sizes;
  for (const Attachment& attachment : plan_.attachments) {
    sizes.push_back(attachment.content->size());
  }
  const TaskRange mine = share_of(sizes, *source_.runtime().team);
  std::vector<Buffer> buffers(source_.budget().workers);
  parallel_for(mine.end - mine.begin, source_.budget().workers, [&](int worker, size_t index) {
    copy_attachment(plan_.attachments[mine.begin + index], buffers[worker], files);
  });
}

void Copier::pool_results() {
  Team& team = *source_.runtime().team;
  std::vector<CastLosses> of_team(losses_.size());
  gather(team, losses_, [&](const std::vector<CastLosses>& of_member) {
    for (size_t item = 0; item < of_member.size(); ++item) of_team[item] += of_member[item];
  });
  losses_ = std::move(of_team);

  // A member knows the CRCs of only its share of the slots, so it sends just those.
  std::vector<std::pair<size_t, uint32_t>> known;
  for (size_t slot = 0; slot < crcs_.size(); ++slot) {
    if (crcs_[slot] != 0) known.emplace_back(slot, crcs_[slot]);
  }
  gather(team, std::move(known), [&](const std::vector<std::pair<size_t, uint32_t>>& of_member) {
    for (const auto& [slot, crc] : of_member) crcs_.at(slot) = crc;
  });
}

}  // namespace shardkit
