#include "lib/read/gaps.hpp"

#include <algorithm>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"
#include "lib/read/record_reader.hpp"

namespace shardkit {
namespace {

/// Each task is some gaps of one record.
struct GapTasks {
  std::vector<UnreadParts> parts;
  std::vector<int64_t> bytes;
};

GapTasks make_gap_tasks(std::span<const UnreadParts> unread, const Budget& budget) {
  constexpr int64_t kTaskBytes = 32 * kMiB;
  GapTasks tasks;
  for (const UnreadParts& of_record : unread) {
    for (ByteRange gap : of_record.gaps) {
      while (gap.length > 0) {
        if (tasks.parts.empty() || tasks.parts.back().record != of_record.record ||
            tasks.bytes.back() >= kTaskBytes) {
          tasks.parts.push_back({.record = of_record.record, .data = of_record.data});
          tasks.bytes.push_back(0);
        }
        const int64_t length = std::min(gap.length, kTaskBytes);
        tasks.parts.back().gaps.push_back({gap.offset, length});
        tasks.bytes.back() += std::max(length, budget.request_bytes);
        gap = {gap.offset + length, gap.length - length};
      }
    }
  }
  return tasks;
}

void read_gaps_of_task(const UnreadParts& task, RecordReader& reader) {
  Source& source = reader.source();
  const std::span<char> room = reader.block(task.data.bytes.length);
  std::vector<ByteRange> parts;
  for (const ByteRange gap : task.gaps) {
    for (int64_t done = 0; done < gap.length; done += std::ssize(room)) {
      parts.push_back({gap.offset + done, std::min(std::ssize(room), gap.length - done)});
    }
  }

  const auto end_of = [&](size_t part) { return parts[part].offset + parts[part].length; };
  for (size_t first = 0, last = 0; first < parts.size(); first = ++last) {
    source.runtime().check_cancelled();
    // One request serves the parts that lie close together.
    const int64_t begin = parts[first].offset;
    while (last + 1 < parts.size() && end_of(last + 1) - begin <= std::ssize(room) &&
           parts[last + 1].offset - end_of(last) <= source.short_gap_bytes(task.record)) {
      ++last;
    }
    const std::span<char> bytes = room.first(end_of(last) - begin);
    reader.stored(task.record).read(task.data.bytes.offset + begin, bytes);
    for (size_t i = first; i <= last; ++i) {
      source.note_bytes(task.record, task.data, parts[i].offset,
                        view_of(bytes.subspan(parts[i].offset - begin, parts[i].length)));
    }
  }
}

}  // namespace

void read_gaps(Source& source) {
  Team& team = *source.runtime().team;
  const GapTasks tasks = make_gap_tasks(broadcast(team, source.unread_parts()), source.budget());
  if (tasks.parts.empty()) return;
  const TaskRange mine = share_of(tasks.bytes, team);
  ProgressMeter progress(source.runtime(), mine.bytes);
  PerWorker<RecordReader> readers(source.budget().workers);
  parallel_for(mine.end - mine.begin, source.budget().workers, [&](int worker, size_t index) {
    try {
      read_gaps_of_task(tasks.parts[mine.begin + index], readers.get(worker, source));
    } catch (const Fault&) {
      // The record stays unchecked, and the scan that follows reports it.
      return;
    }
    progress.advance(tasks.bytes[mine.begin + index]);
  });
  source.settle();
}

}  // namespace shardkit
