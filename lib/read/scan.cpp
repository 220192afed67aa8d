#include "lib/read/scan.hpp"

#include <algorithm>
#include <map>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/read/open_tensor.hpp"
#include "lib/read/record_reader.hpp"

namespace shardkit {
namespace {

/// One task of read_gaps(): some gaps of one record.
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

/// Collective, between two passes that have been settled. Reads what the job has not read of the
/// records that it has read in part, so that their CRCs add up. It reports no damage: a record that
/// fails stays unchecked, for a scan to read whole.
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

/// Some neighbouring records, or one of the `parts` that a large record is shared out in.
struct ScanTask {
  size_t begin = 0;
  size_t end = 0;
  int64_t part = 0;
  int64_t parts = 1;
};

/// Records up to this size are read ahead whole. Even a scan of headers does that with records that
/// are no longer than a short gap.
int64_t most_bytes_read_whole(const Source& source, ScanDepth depth) {
  const Budget& budget = source.budget();
  if (depth == ScanDepth::headers) return source.short_gap_bytes();
  return source.requests().is_slow() ? budget.tile_bytes : budget.tile_bytes / 2;
}

class Scan {
 public:
  Scan(Source& source, ScanDepth depth)
      : source_(source),
        state_dict_(source.state_dict()),
        deep_(depth == ScanDepth::every_byte),
        whole_bytes_(most_bytes_read_whole(source, depth)) {
    list_chunks();
    make_tasks();
  }

  Findings run() {
    const TaskRange mine = share_of(task_bytes_, *source_.runtime().team);
    ProgressMeter progress(source_.runtime(), mine.bytes);
    PerWorker<RecordReader> readers(source_.budget().workers);
    std::vector<Findings> by_task(mine.end - mine.begin);
    parallel_for(by_task.size(), source_.budget().workers, [&](int worker, size_t index) {
      run_task(tasks_[mine.begin + index], readers.get(worker, source_), by_task[index]);
      progress.advance(task_bytes_[mine.begin + index]);
    });
    Findings findings;
    for (const Findings& some : by_task) findings.add(some);
    findings.pool(*source_.runtime().team);
    return findings;
  }

  /// Leaves only the split records whose parts did not prove them sound, each as one task.
  void keep_unproven_split_records() {
    std::erase_if(tasks_, [&](const ScanTask& task) {
      return task.parts == 1 || task.part > 0 ||
             source_.state(chunks_[task.begin].chunk().record) != RecordState::unchecked;
    });
    task_bytes_.clear();
    for (ScanTask& task : tasks_) {
      task.parts = 1;
      task_bytes_.push_back(cost(chunks_[task.begin]));
    }
  }

  /// Collective. Gives a `not-portable` warning for each requirement that the runs have met.
  void warn_of_requirements(Findings& findings) {
    Team& team = *source_.runtime().team;
    std::map<std::string, std::set<std::string>> of_team;
    gather(team, std::move(keys_by_requirement_), [&](const KeysByRequirement& of_member) {
      for (const auto& [requirement, keys] : of_member) {
        of_team[requirement].insert(keys.begin(), keys.end());
      }
    });
    Findings warnings;
    for (const auto& [requirement, keys] : of_team) {
      warnings.warn_of_keys(Code::not_portable, "these load only with " + requirement,
                            std::vector(keys.begin(), keys.end()));
    }
    findings.add(broadcast(team, std::move(warnings)));
  }

 private:
  using KeysByRequirement = std::map<std::string, std::vector<std::string>>;

  [[nodiscard]] const Record& record_of(ChunkRef chunk) const {
    return state_dict_.record(chunk.chunk().record);
  }

  /// About how many bytes the scan reads of the chunk's record.
  [[nodiscard]] int64_t cost(ChunkRef chunk) const {
    const int64_t length = record_of(chunk).stored.length;
    return deep_ || length <= whole_bytes_ ? length : 2 * kRecordEndBytes;
  }

  void list_chunks() {
    std::vector<bool> listed(state_dict_.record_count());
    for (const Entry* entry : state_dict_.with_inputs(state_dict_.entries())) {
      if (entry->unusable()) continue;
      for_each_copy(*entry, [&](ChunkRef chunk) {
        const uint32_t record = chunk.chunk().record;
        if (state_dict_.computed(record) != nullptr) return;
        if (!state_dict_.can_read(record) || source_.state(record) != RecordState::unchecked ||
            listed[record] || (!deep_ && record_of(chunk).bare)) {
          return;
        }
        listed[record] = true;
        chunks_.push_back(chunk);
      });
    }
    std::stable_sort(chunks_.begin(), chunks_.end(), [&](ChunkRef a, ChunkRef b) {
      return std::tie(record_of(a).file, record_of(a).stored.offset) <
             std::tie(record_of(b).file, record_of(b).stored.offset);
    });
  }

  void make_tasks() {
    constexpr int64_t kPartBytes = 32 * kMiB;
    size_t begin = 0;
    while (begin < chunks_.size()) {
      size_t end = begin + 1;
      int64_t bytes = cost(chunks_[begin]);
      while (end < chunks_.size() && bytes + cost(chunks_[end]) <= source_.budget().tile_bytes) {
        bytes += cost(chunks_[end]);
        ++end;
      }
      const bool splits = chunks_[begin].entry->is_tensor &&
                          record_of(chunks_[begin]).codec == Codec::none &&
                          !state_dict_.is_sequential(chunks_[begin].chunk().record);
      const int64_t parts = splits ? std::max<int64_t>(1, bytes / kPartBytes) : 1;
      for (int64_t part = 0; part < parts; ++part) {
        tasks_.push_back({.begin = begin, .end = end, .part = part, .parts = parts});
        task_bytes_.push_back(bytes / parts);
      }
      begin = end;
    }
  }

  void run_task(const ScanTask& task, RecordReader& reader, Findings& findings) {
    std::vector<uint32_t> small;
    std::vector<uint32_t> large;
    for (size_t i = task.begin; i < task.end; ++i) {
      const bool is_small = record_of(chunks_[i]).stored.length <= whole_bytes_;
      (is_small ? small : large).push_back(chunks_[i].chunk().record);
    }
    reader.read_ahead(small, large);
    for (size_t i = task.begin; i < task.end; ++i) {
      try {
        if (task.parts > 1) {
          check_part(chunks_[i], task, reader);
        } else {
          const bool checked = chunks_[i].entry->is_tensor && check_tensor(chunks_[i], reader);
          if (!checked) check_whole(chunks_[i], reader, findings);
        }
      } catch (const Fault& fault) {
        // A split record that fails stays unproven, and is read again whole to be reported once.
        if (task.parts == 1) findings.add(record_finding(state_dict_, chunks_[i], fault));
      }
      reader.drop_scratch();
    }
  }

  /// False if the record holds a foreign tensor, which only check_whole() can judge.
  bool check_tensor(ChunkRef chunk, RecordReader& reader) const {
    if (!deep_) return reader.peek_header(chunk).foreign_type.empty();
    OpenTensor tensor(reader, chunk, source_.budget().stream_bytes, OpenTensor::Use::whole);
    if (!tensor.header().foreign_type.empty()) return false;
    if (record_of(chunk).codec == Codec::none) {
      const uint32_t record = chunk.chunk().record;
      reader.verify(record, reader.stored(record), {&tensor.header().data, 1});
    }
    tensor.finish();
    return true;
  }

  void check_part(ChunkRef chunk, const ScanTask& task, RecordReader& reader) const {
    const uint32_t record = chunk.chunk().record;
    const OpenTensor tensor(reader, chunk, /*memory_bytes=*/0);
    if (!tensor.header().foreign_type.empty()) return;
    const Checksummed& data = tensor.header().data;
    const int64_t step = ceil_div(data.bytes.length, task.parts);
    const int64_t begin = std::min(task.part * step, data.bytes.length);
    const int64_t length = std::min(step, data.bytes.length - begin);
    const uint32_t crc =
        reader.crc_of_range(reader.stored(record), {data.bytes.offset + begin, length});
    if (tensor.checked_by_caller()) source_.note_read(record, data, {begin, length}, crc);
  }

  void check_whole(ChunkRef chunk, RecordReader& reader, Findings& findings) {
    const std::unique_ptr<Readable> plain = reader.plain(chunk, source_.budget().tile_bytes);
    const RecordContents contents = reader.parser_of(chunk).read_contents(*plain);
    if (contents.has_float_tensors) source_.note_hidden_floats(chunk.chunk().record);
    if (!contents.suspect_callables.empty()) {
      Finding finding = suspect_callable_warning(state_dict_.file_of(chunk.chunk()).name,
                                                 contents.suspect_callables);
      finding.key = chunk.entry->key;
      findings.add(std::move(finding));
    }
    note_requirements(chunk, contents.requirements);
    if (deep_) reader.verify(chunk.chunk().record, *plain, contents.members);
  }

  void note_requirements(ChunkRef chunk, const std::vector<std::string>& requirements) {
    // A made-up record is a part of a file that was judged as a whole when it was opened.
    if (requirements.empty() || state_dict_.file_of(chunk.chunk()).synthetic) return;
    const std::lock_guard lock(mutex_);
    std::vector<std::string>& keys = keys_by_requirement_[join(requirements, " and ")];
    if (keys.empty() || keys.back() != chunk.entry->key) keys.push_back(chunk.entry->key);
  }

  Source& source_;
  const StateDict& state_dict_;
  bool deep_;
  int64_t whole_bytes_;
  std::vector<ChunkRef> chunks_;
  std::vector<ScanTask> tasks_;
  std::vector<int64_t> task_bytes_;
  std::mutex mutex_;
  KeysByRequirement keys_by_requirement_;
};

}  // namespace

Findings scan_records(Source& source, ScanDepth depth) {
  source.settle();
  if (depth == ScanDepth::every_byte) read_gaps(source);
  Scan scan(source, depth);
  Findings findings = scan.run();
  source.settle();
  scan.keep_unproven_split_records();
  findings.add(scan.run());
  source.settle();
  scan.warn_of_requirements(findings);
  return findings;
}

void verify_rest(Source& source) {
  const Findings findings = scan_records(source, ScanDepth::every_byte);
  // Look for changed files first, since a file that is being rewritten also looks damaged.
  source.state_dict().require_unchanged();
  findings.require_no_errors();
}

}  // namespace shardkit
