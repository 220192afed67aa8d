#include "lib/copy/copier.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <set>

#include "lib/base/limits.hpp"
#include "lib/copy/scatterer.hpp"
#include "lib/read/box_reader.hpp"
#include "lib/read/scan.hpp"

namespace shardkit {
namespace {

/// Runs `work`, and makes a Fault that it throws a finding about the bytes' place in the source.
void with_provenance_context(const Provenance& from, const std::function<void()>& work) {
  try {
    work();
  } catch (const Fault& fault) {
    const ByteRange bytes = from.stored.bytes;
    throw DamagedError(
        {make_finding(fault.code_or(Code::bad_record),
                      {.file = from.file,
                       .message = fmt::format("bytes {} to {}: {}", bytes.offset,
                                              bytes.offset + bytes.length, fault.what())})});
  }
}

/// Whether the item's boxes are just its stored chunks, and those are no plain runs of rows. Bands
/// of whole rows would join them, only to be cut apart again and summed a second time.
bool is_copied_by_chunk(const StateDict& state_dict, const CopyItem& item) {
  const Entry& entry = *item.entry;
  if (item.boxes.size() != entry.boxes().size() || item.boxes.size() < 2 ||
      entry.shape.size() < 2 || state_dict.is_compressed(entry) ||
      state_dict.computed_depth() > 0) {
    return false;
  }
  const auto sorted = [](const BoxList& list) {
    std::vector<BoxView> boxes;
    for (size_t i = 0; i < list.size(); ++i) boxes.push_back(list[i]);
    std::ranges::sort(boxes, box_less);
    return boxes;
  };
  const auto is_narrow = [&](BoxView box) { return box.sizes().back() < entry.shape.back(); };
  const std::vector<BoxView> targets = sorted(item.boxes);
  return (entry.traits().keeps_chunks || std::ranges::any_of(targets, is_narrow)) &&
         std::ranges::equal(targets, sorted(entry.boxes()), same_box);
}

/// The item's boxes, with one of each file in turn.
BoxList boxes_by_turns(const CopyPlan& plan, const CopyItem& item) {
  std::map<uint32_t, size_t> counts;
  std::vector<std::pair<size_t, size_t>> turns;
  for (size_t i = 0; i < item.boxes.size(); ++i) {
    turns.emplace_back(counts[plan.slots[item.first_slot + i].file]++, i);
  }
  std::ranges::sort(turns);
  BoxList boxes(item.boxes.ndim());
  for (const auto& [turn, index] : turns) boxes.push_back(item.boxes[index]);
  return boxes;
}

/// One thread's means to copy the companions of the items that it walks.
class CompanionCopier {
 public:
  CompanionCopier(Source& source, const CopyPlan& plan, OutputSums& sums, Writable& files)
      : reader_(source), scatterer_(plan, /*ranges=*/nullptr, source.budget(), sums, files) {}

  /// Copies the box of `tile`, and returns its elements, which last until the next call.
  std::string_view copy(const CopyItem& item, const Tile& tile) {
    const std::span<char> elements = buffer_.get(item.entry->box_bytes(tile.box));
    reader_.known_crcs().clear();
    reader_.read(*item.entry, tile.box, elements.data());
    scatterer_.take(item,
                    {tile.item, tile.task, tile.box, view_of(elements), reader_.known_crcs()});
    scatterer_.flush();
    return view_of(elements);
  }

  void finish_task() { reader_.finish(); }

 private:
  BoxReader reader_;
  Scatterer scatterer_;
  Buffer buffer_;
};

/// A slot whose frame or data reaches into the ranges that are being filled.
struct TouchedSlot {
  const CopyItem* item = nullptr;
  size_t index = 0;
  bool had_crc = false;
};

}  // namespace

void ByteCopier::copy_range(const Readable& from, ByteRange range, uint32_t file, int64_t offset,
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

std::vector<ByteCopier::Wanted> ByteCopier::list_wanted(std::span<const CopyItem* const> items,
                                                        const OutputRanges* ranges) const {
  std::vector<Wanted> wanted;
  for (const CopyItem* item : items) {
    for (uint32_t i = 0; i < item->excerpts.size(); ++i) {
      const Slot& slot = plan_.slots[item->first_slot + i];
      const ByteRange kept = clip(ranges, slot.file, slot.data);
      if (kept.length == 0) continue;
      const Excerpt& excerpt = item->excerpts[i];
      wanted.push_back({.chunk = {item->entry, excerpt.chunk},
                        .in_record = {excerpt.offset + kept.offset - slot.data.offset, kept.length},
                        .file = slot.file,
                        .offset_in_file = kept.offset});
    }
  }
  return wanted;
}

void ByteCopier::copy_batch(std::span<const Wanted> batch, RecordReader& reader, Buffer& buffer,
                            Writable& files) {
  const Budget& budget = source_.budget();
  std::vector<uint32_t> small;
  for (const Wanted& one : batch) {
    const Chunk& chunk = one.chunk.chunk();
    const int64_t stored_bytes = source_.state_dict().stored_bytes(chunk);
    if (stored_bytes > 0 && stored_bytes <= budget.request_bytes) small.push_back(chunk.record);
  }
  reader.read_ahead(small);

  WriteQueue queue(files, budget.band_bytes);
  std::unique_ptr<Readable> record;
  for (size_t i = 0; i < batch.size(); ++i) {
    const Wanted& one = batch[i];
    if (i == 0 || !one.is_of_record_of(batch[i - 1])) {
      reader.drop_scratch();
      record = read_whole_record(reader, one.chunk);
    }
    if (one.in_record.length > budget.request_bytes) {
      copy_range(*record, one.in_record, one.file, one.offset_in_file, buffer, files);
    } else {
      queue.add_owned(one.file, one.offset_in_file, record->read(one.in_record));
      progress_.advance(one.in_record.length);
    }
  }
  queue.flush();
}

void ByteCopier::copy_excerpts(std::span<const CopyItem* const> items, const OutputRanges* ranges,
                               const Team& team, Writable& files) {
  // Small records go in batches, which share their reads and writes. No record is in two batches,
  // since it is read and checked once for all of its excerpts.
  const std::vector<Wanted> wanted = list_wanted(items, ranges);
  const int64_t most_batch_bytes = source_.budget().tile_bytes / 2;
  std::vector<size_t> starts;
  std::vector<int64_t> batch_bytes;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (i == 0 ||
        (batch_bytes.back() > most_batch_bytes && !wanted[i].is_of_record_of(wanted[i - 1]))) {
      starts.push_back(i);
      batch_bytes.push_back(0);
    }
    batch_bytes.back() += wanted[i].in_record.length;
  }
  starts.push_back(wanted.size());

  const TaskRange mine = share_of(batch_bytes, team);
  PerWorker<RecordReader> readers(source_.budget().workers);
  std::vector<Buffer> buffers(source_.budget().workers);
  parallel_for(mine.end - mine.begin, source_.budget().workers, [&](int worker, size_t index) {
    const size_t start = starts[mine.begin + index];
    copy_batch(std::span(wanted).subspan(start, starts[mine.begin + index + 1] - start),
               readers.get(worker, source_), buffers[worker], files);
  });
}

void ByteCopier::check_attachment(const Provenance& from, uint32_t crc) {
  require_crc(crc, from.stored.crc);
  if (from.record != kNone) source_.set_state(from.record, RecordState::sound);
}

void ByteCopier::copy_attachment(size_t number, ByteRange range, Buffer& buffer, Writable& files) {
  const Attachment& attachment = plan_.attachments[number];
  const Readable& content = *attachment.content;
  const int64_t offset = attachment.offset + range.offset;
  if (!attachment.provenance || are_checks_finished_) {
    int64_t shown = range.offset;
    copy_range(content, range, attachment.file, offset, buffer, files, [&](std::string_view block) {
      if (plan_.watch_attachments) plan_.watch_attachments(attachment, shown, block);
      shown += std::ssize(block);
    });
    return;
  }
  with_provenance_context(*attachment.provenance, [&] {
    uint32_t crc = 0;
    copy_range(content, range, attachment.file, offset, buffer, files,
               [&](std::string_view block) { crc = crc_of(block, crc); });
    const std::optional<uint32_t> whole = ledger_.add({number, content.size()}, range, crc);
    if (whole) check_attachment(*attachment.provenance, *whole);
  });
}

void ByteCopier::copy_attachments(std::span<const size_t> numbers, const OutputRanges* ranges,
                                  const Team& team, Writable& files) {
  constexpr int64_t kTaskBytes = 8 * kMiB;
  std::vector<std::pair<size_t, ByteRange>> tasks;
  std::vector<int64_t> task_bytes;
  for (const size_t number : numbers) {
    const Attachment& attachment = plan_.attachments[number];
    const ByteRange kept =
        clip(ranges, attachment.file, {attachment.offset, attachment.content->size()});
    const int64_t most_task_bytes = attachment.content->is_sequential() ? kept.length : kTaskBytes;
    for (int64_t done = 0; done < kept.length; done += most_task_bytes) {
      task_bytes.push_back(std::min(most_task_bytes, kept.length - done));
      tasks.emplace_back(number,
                         ByteRange{kept.offset - attachment.offset + done, task_bytes.back()});
    }
  }
  const TaskRange mine = share_of(task_bytes, team);
  // Tasks take the files by turns, since the kernel lets one thread write a file at a time.
  std::ranges::stable_sort(
      std::span(tasks).subspan(mine.begin, mine.end - mine.begin), {}, [&](const auto& task) {
        return (plan_.attachments[task.first].offset + task.second.offset) / kTaskBytes;
      });
  std::vector<Buffer> buffers(source_.budget().workers);
  parallel_for(mine.end - mine.begin, source_.budget().workers, [&](int worker, size_t index) {
    const auto& [number, range] = tasks[mine.begin + index];
    copy_attachment(number, range, buffers[worker], files);
  });
}

void ByteCopier::finish_checks() {
  for (const CrcLedger::Sum& sum : ledger_.pool(*source_.runtime().team)) {
    const Provenance& from = *plan_.attachments[sum.range.id].provenance;
    with_provenance_context(from, [&] { check_attachment(from, sum.crc); });
  }
  are_checks_finished_ = true;
}

Copier::Copier(Source& source, const CopyPlan& plan, ProgressMeter& progress)
    : source_(source),
      plan_(plan),
      progress_(progress),
      bytes_(source, plan, progress),
      sums_(plan) {}

void Copier::copy_items(Writable& files) {
  const Team& team = *source_.runtime().team;
  std::vector<const CopyItem*> items;
  for (const CopyItem& item : plan_.items) items.push_back(&item);
  bytes_.copy_excerpts(items, nullptr, team, files);
  copy_boxes(items, nullptr, team, files);
  if (plan_.frame) frame_the_rest(files);
}

void Copier::copy_attachments(Writable& files) {
  std::vector<size_t> numbers(plan_.attachments.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  bytes_.copy_attachments(numbers, nullptr, *source_.runtime().team, files);
}

void Copier::copy_ranges(const OutputRanges& ranges, Writable& files) {
  if (!index_) index_.emplace(plan_);
  const std::vector<const CopyItem*> items = index_->items_in(ranges);
  std::vector<TouchedSlot> touched;
  for (const CopyItem* item : items) {
    for (size_t index = 0; plan_.frame && index < item->boxes.size(); ++index) {
      const Slot& slot = plan_.slots[item->first_slot + index];
      if (clip(&ranges, slot.file, slot.framed()).length == 0) continue;
      touched.push_back({item, index, sums_.crc(item->first_slot + index).has_value()});
    }
  }

  bytes_.copy_attachments(index_->attachments_in(ranges), &ranges, solo_team(), files);
  bytes_.copy_excerpts(items, &ranges, solo_team(), files);
  copy_boxes(items, &ranges, solo_team(), files);

  for (const auto& [item, index, had_crc] : touched) {
    const std::optional<uint32_t> crc = sums_.crc(item->first_slot + index);
    if (!crc) continue;
    const Slot& slot = plan_.slots[item->first_slot + index];
    const Frame frame = plan_.frame(*item, index, *crc);
    if (had_crc) {
      write_within(ranges, slot.file, slot.framed().offset, frame.head, files);
    } else {
      files.write_bytes(slot.file, slot.framed().offset, frame.head);
    }
    write_within(ranges, slot.file, slot.data.offset + slot.data.length, frame.tail, files);
  }
}

void Copier::copy_boxes(std::span<const CopyItem* const> items, const OutputRanges* ranges,
                        const Team& team, Writable& files) {
  std::vector<const CopyItem*> walked;
  std::vector<WalkItem> walk;
  std::deque<BoxList> reordered;
  const auto add = [&](const CopyItem* item, std::optional<Box> region) {
    walked.push_back(item);
    walk.push_back({.entry = item->entry,
                    .targets = &item->boxes,
                    .widest_element_bytes = element_bytes(item->dtype),
                    .region = std::move(region)});
  };
  // Some ranges of the output may hold an item without its companion.
  std::set<const CopyItem*> companions;
  for (const CopyItem* item : items) {
    if (ranges == nullptr && item->companion != nullptr) companions.insert(item->companion);
  }
  for (const CopyItem* item : items) {
    if (item->boxes.empty() || companions.contains(item)) continue;
    if (ranges == nullptr && is_copied_by_chunk(source_.state_dict(), *item)) {
      add(item, std::nullopt);
      walk.back().targets = &reordered.emplace_back(boxes_by_turns(plan_, *item));
      walk.back().is_by_target = true;
      continue;
    }
    if (ranges == nullptr || holds_item(*ranges, plan_, *item)) {
      add(item, std::nullopt);
      continue;
    }
    const std::vector<Box> regions = regions_for(*ranges, plan_, *item);
    if (!regions.empty()) source_.expect_overlapping_reads(*item->entry);
    for (const Box& region : regions) add(item, region);
  }

  PerWorker<Scatterer> scatterers(source_.budget().workers);
  const auto scatterer = [&](int worker) -> Scatterer& {
    return scatterers.get(worker, plan_, ranges, source_.budget(), sums_, files);
  };
  PerWorker<CompanionCopier> companion_copiers(source_.budget().workers);
  const auto companion_copier = [&](int worker) -> CompanionCopier& {
    return companion_copiers.get(worker, source_, plan_, sums_, files);
  };
  const auto take = [&](int worker, const Tile& tile) {
    const CopyItem& item = *walked[tile.item];
    std::string_view beside;
    if (companions.contains(item.companion)) {
      beside = companion_copier(worker).copy(*item.companion, tile);
      progress_.advance(std::ssize(beside));
    }
    if (plan_.watch) plan_.watch(worker, *item.entry, tile, beside);
    scatterer(worker).take(item, tile);
  };
  const auto finish_task = [&](int worker) {
    if (!companions.empty()) companion_copier(worker).finish_task();
  };
  const auto flush = [&](int worker) { scatterer(worker).flush(); };
  // Whole tensors fill one file after another, so threads on neighbouring tasks would wait for one
  // file. Compressed records are still read in order, so that each can be let go soon.
  const bool spreads_threads =
      plan_.files.size() > 1 && !source_.state_dict().has_zstd() &&
      std::ranges::all_of(walked, [](const CopyItem* item) { return item->boxes.size() == 1; });
  walk_tensors(source_, walk,
               {.take = take,
                .flush = flush,
                .finish_task = finish_task,
                .spreads_threads = spreads_threads},
               progress_, team);
}

/// The leader frames the slots that no one member completed: shared ones, and empty ones.
void Copier::frame_the_rest(Writable& files) {
  Team& team = *source_.runtime().team;
  const std::vector<size_t> shared = sums_.finish_shared_slots(team);
  if (!team.leads()) return;
  WriteQueue queue(files, source_.budget().band_bytes);
  for (const size_t slot : shared) {
    const CopyItem& item = plan_.item_of(slot);
    queue_frame(plan_, item, slot - item.first_slot, sums_.crcs()[slot], queue);
  }
  for (const CopyItem& item : plan_.items) {
    for (size_t index = 0; index < item.boxes.size(); ++index) {
      if (item.boxes[index].empty()) queue_frame(plan_, item, index, /*crc=*/0, queue);
    }
  }
  queue.flush();
}

void Copier::finish() {
  bytes_.finish_checks();
  verify_rest(source_);
  sums_.pool(*source_.runtime().team);
}

}  // namespace shardkit
