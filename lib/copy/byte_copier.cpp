#include "lib/copy/byte_copier.hpp"

#include <algorithm>

#include "lib/read/record_reader.hpp"
#include "lib/support/limits.hpp"

namespace shardkit {
namespace {

/// Runs `work`, and makes a Fault that it throws a finding about the bytes' place in the source.
void blaming_bytes(const Provenance& from, const std::function<void()>& work) {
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

void ByteCopier::copy_excerpts(std::span<const CopyItem* const> items, const Portion* portion,
                               const Team& team, Writable& files) {
  // A task is the excerpts of one record, which is then read and checked once for them all.
  struct Task {
    const CopyItem* item;
    std::vector<size_t> indexes;
  };
  std::vector<Task> tasks;
  std::vector<int64_t> task_bytes;
  for (const CopyItem* item : items) {
    std::optional<uint32_t> last_chunk;
    for (size_t i = 0; i < item->excerpts.size(); ++i) {
      const Slot& slot = plan_.slots[item->first_slot + i];
      const int64_t bytes = clip(portion, slot.file, slot.data).length;
      if (bytes == 0) continue;
      if (last_chunk != item->excerpts[i].chunk) {
        last_chunk = item->excerpts[i].chunk;
        tasks.push_back({.item = item});
        task_bytes.push_back(0);
      }
      tasks.back().indexes.push_back(i);
      task_bytes.back() += bytes;
    }
  }
  const TaskRange mine = share_of(task_bytes, team);
  PerWorker<RecordReader> readers(source_.budget().workers);
  std::vector<Buffer> buffers(source_.budget().workers);
  parallel_for(mine.end - mine.begin, source_.budget().workers, [&](int worker, size_t index) {
    const Task& task = tasks[mine.begin + index];
    const CopyItem& item = *task.item;
    RecordReader& reader = readers.get(worker, source_);
    const auto record =
        read_whole_record(reader, {item.entry, item.excerpts[task.indexes[0]].chunk});
    for (const size_t i : task.indexes) {
      const Slot& slot = plan_.slots[item.first_slot + i];
      const ByteRange kept = clip(portion, slot.file, slot.data);
      copy_range(*record, {item.excerpts[i].offset + kept.offset - slot.data.offset, kept.length},
                 slot.file, kept.offset, buffers[worker], files);
    }
    reader.drop_scratch();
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
    copy_range(content, range, attachment.file, offset, buffer, files);
    return;
  }
  blaming_bytes(*attachment.provenance, [&] {
    uint32_t crc = 0;
    copy_range(content, range, attachment.file, offset, buffer, files,
               [&](std::string_view block) { crc = crc_of(block, crc); });
    const std::optional<uint32_t> whole = ledger_.add({number, content.size()}, range, crc);
    if (whole) check_attachment(*attachment.provenance, *whole);
  });
}

void ByteCopier::copy_attachments(std::span<const size_t> numbers, const Portion* portion,
                                  const Team& team, Writable& files) {
  // A portion may hold nothing but one attachment, which its threads then share.
  const int64_t most_task_bytes = portion != nullptr ? 8 * kMiB : limits::kCheckpointBytes;
  std::vector<std::pair<size_t, ByteRange>> tasks;
  std::vector<int64_t> task_bytes;
  for (const size_t number : numbers) {
    const Attachment& attachment = plan_.attachments[number];
    const ByteRange kept =
        clip(portion, attachment.file, {attachment.offset, attachment.content->size()});
    for (int64_t done = 0; done < kept.length; done += most_task_bytes) {
      task_bytes.push_back(std::min(most_task_bytes, kept.length - done));
      tasks.emplace_back(number,
                         ByteRange{kept.offset - attachment.offset + done, task_bytes.back()});
    }
  }
  const TaskRange mine = share_of(task_bytes, team);
  std::vector<Buffer> buffers(source_.budget().workers);
  parallel_for(mine.end - mine.begin, source_.budget().workers, [&](int worker, size_t index) {
    const auto& [number, range] = tasks[mine.begin + index];
    copy_attachment(number, range, buffers[worker], files);
  });
}

void ByteCopier::finish_checks() {
  for (const CrcLedger::Sum& sum : ledger_.pool(*source_.runtime().team)) {
    const Provenance& from = *plan_.attachments[sum.range.id].provenance;
    blaming_bytes(from, [&] { check_attachment(from, sum.crc); });
  }
  are_checks_finished_ = true;
}

}  // namespace shardkit
