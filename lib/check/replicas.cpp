#include "lib/check/replicas.hpp"

#include <algorithm>
#include <map>

#include "lib/base/text.hpp"
#include "lib/read/box_reader.hpp"
#include "lib/read/tiling.hpp"

namespace shardkit {
namespace {

/// A chunk and its replicas.
using Copies = std::vector<ChunkRef>;

class ReplicaComparer {
 public:
  explicit ReplicaComparer(Source& source) : source_(source), reader_(source) {}

  /// A copy that differs from the first, if there is one.
  std::optional<ChunkRef> find_odd_one(const Copies& copies) {
    RecordReader& records = reader_.records();
    const auto header = [&](ChunkRef chunk) {
      return with_file_context(source_.state_dict(), chunk,
                               [&] { return records.peek_header(chunk); });
    };
    if (!copies[0].entry->is_tensor) return compare_records(copies);
    const TensorHeader first = header(copies[0]);
    if (!first.foreign_type.empty()) return compare_records(copies);
    for (const ChunkRef copy : copies) {
      if (first.quantization && header(copy).quantization != first.quantization) return copy;
    }
    return compare_values(copies);
  }

 private:
  std::optional<ChunkRef> compare_records(const Copies& copies) {
    RecordReader& records = reader_.records();
    const std::unique_ptr<Readable> first = read_whole_record(records, copies[0]);
    const auto odd = std::find_if(copies.begin() + 1, copies.end(), [&](ChunkRef copy) {
      return !with_file_context(source_.state_dict(), copy, [&] {
        return records.parser_of(copy).same_value(*first, *read_whole_record(records, copy));
      });
    });
    records.drop_scratch();
    return odd != copies.end() ? std::optional(*odd) : std::nullopt;
  }

  std::optional<ChunkRef> compare_values(const Copies& copies) {
    const Entry& entry = *copies[0].entry;
    const int64_t tile_bytes = source_.budget().tile_bytes;
    std::optional<ChunkRef> odd;
    for_each_band(
        copies[0].box(), tile_bytes / element_bytes(entry.dtype), BoxList(), [&](const Box& band) {
          source_.runtime().check_cancelled();
          const std::span<char> first = first_.get(tile_bytes).first(entry.box_bytes(band));
          const std::span<char> other = other_.get(tile_bytes).first(first.size());
          reader_.read(copies[0], band, first.data());
          for (size_t i = 1; i < copies.size(); ++i) {
            reader_.read(copies[i], band, other.data());
            if (!odd && view_of(first) != view_of(other)) odd = copies[i];
            reader_.known_crcs().clear();
          }
        });
    reader_.finish();
    return odd;
  }

  Source& source_;
  BoxReader reader_;
  Buffer first_;
  Buffer other_;
};

}  // namespace

Findings compare_replicas(Source& source, Severity severity,
                          const std::set<const Entry*>& skipped) {
  const StateDict& state_dict = source.state_dict();
  std::vector<Copies> tasks;
  std::vector<int64_t> task_bytes;
  for (const Entry* entry : state_dict.with_inputs(state_dict.entries())) {
    if (entry->unusable() || skipped.contains(entry)) continue;
    std::map<uint32_t, Copies> by_chunk;
    for_each_copy(*entry, [&](ChunkRef copy) {
      if (!copy.is_replica()) return;
      const uint32_t original = copy.replica().of;
      Copies& copies = by_chunk[original];
      if (copies.empty()) copies.push_back({entry, original});
      copies.push_back(copy);
    });
    for (auto& [chunk, copies] : by_chunk) {
      task_bytes.push_back((entry->box_bytes(entry->boxes()[chunk]) + 1) * std::ssize(copies));
      tasks.push_back(std::move(copies));
    }
  }
  const TaskRange mine = share_of(task_bytes, *source.runtime().team);
  ProgressMeter progress(source.runtime(), mine.bytes);
  PerWorker<ReplicaComparer> comparers(source.budget().workers);
  std::vector<std::optional<ChunkRef>> odd(tasks.size());
  parallel_for(mine.end - mine.begin, source.budget().workers, [&](int worker, size_t index) {
    odd[mine.begin + index] = comparers.get(worker, source).find_odd_one(tasks[mine.begin + index]);
    progress.advance(task_bytes[mine.begin + index]);
  });
  source.settle();

  Findings findings;
  const Entry* reported = nullptr;
  for (size_t task = 0; task < tasks.size(); ++task) {
    if (!odd[task] || odd[task]->entry == reported) continue;
    reported = odd[task]->entry;
    const std::string& first_file = state_dict.file_of(tasks[task][0].chunk()).name;
    Finding finding = record_finding(
        state_dict, *odd[task],
        Fault(Code::replica_mismatch, "it differs from the copy in " + printable(first_file)));
    finding.severity = severity;
    findings.add(std::move(finding));
  }
  findings.pool(*source.runtime().team);
  return findings;
}

}  // namespace shardkit
