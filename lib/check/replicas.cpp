#include "lib/check/replicas.hpp"

#include <algorithm>
#include <map>

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/read/box_reader.hpp"
#include "lib/read/tiling.hpp"

namespace shardkit {
namespace {

/// A chunk and its replicas.
using Copies = std::vector<ChunkRef>;

/// Two copies that differ. The odd one is the likelier to be wrong.
struct Mismatch {
  ChunkRef odd;
  ChunkRef other;
};

/// `differs` says of each copy whether it differs from the first.
std::optional<Mismatch> find_mismatch(const Copies& copies, const std::vector<bool>& differs) {
  const auto count = static_cast<size_t>(std::count(differs.begin(), differs.end(), true));
  if (count == 0) return std::nullopt;
  const ChunkRef unlike = copies[std::find(differs.begin(), differs.end(), true) - differs.begin()];
  return 2 * count > copies.size() ? Mismatch{copies[0], unlike} : Mismatch{unlike, copies[0]};
}

class ReplicaComparer {
 public:
  explicit ReplicaComparer(Source& source) : source_(source), reader_(source) {}

  std::optional<Mismatch> compare(const Copies& copies) {
    std::vector<bool> differs(copies.size());
    const bool is_plain = copies[0].entry->is_tensor && header_of(copies[0]).foreign_type.empty();
    if (!is_plain) {
      compare_records(copies, differs);
    } else if (!compare_headers(copies, differs)) {
      compare_values(copies, differs);
    }
    return find_mismatch(copies, differs);
  }

 private:
  TensorHeader header_of(ChunkRef chunk) {
    return with_file_context(source_.state_dict(), chunk,
                             [&] { return reader_.records().peek_header(chunk); });
  }

  /// Returns true if the headers settle it. Copies that have passed their CRCs, and are the same
  /// view of data with the same CRC, are equal and need not be read again.
  bool compare_headers(const Copies& copies, std::vector<bool>& differs) {
    const StateDict& state_dict = source_.state_dict();
    const TensorHeader first = header_of(copies[0]);
    bool are_equal = first.data.crc != 0;
    for (size_t i = 0; i < copies.size(); ++i) {
      are_equal = are_equal && source_.state(copies[i].chunk().record) == RecordState::sound;
      if (i == 0 || (!are_equal && !first.quantization)) continue;
      const TensorHeader header = header_of(copies[i]);
      differs[i] = header.quantization != first.quantization;
      are_equal = are_equal && header.data.crc == first.data.crc &&
                  header.data.bytes.length == first.data.bytes.length &&
                  state_dict.view_of(copies[i].chunk(), header) ==
                      state_dict.view_of(copies[0].chunk(), first);
    }
    return are_equal;
  }

  void compare_records(const Copies& copies, std::vector<bool>& differs) {
    RecordReader& records = reader_.records();
    const std::unique_ptr<Readable> first = read_whole_record(records, copies[0]);
    for (size_t i = 1; i < copies.size(); ++i) {
      differs[i] = !with_file_context(source_.state_dict(), copies[i], [&] {
        return records.parser_of(copies[i]).same_value(*first,
                                                       *read_whole_record(records, copies[i]));
      });
    }
    records.drop_scratch();
  }

  void compare_values(const Copies& copies, std::vector<bool>& differs) {
    const Entry& entry = *copies[0].entry;
    const int64_t tile_bytes = source_.budget().tile_bytes;
    for_each_band(
        copies[0].box(), tile_bytes / element_bytes(entry.dtype), BoxList(), [&](const Box& band) {
          source_.runtime().check_cancelled();
          const std::span<char> first = first_.get(tile_bytes).first(entry.box_bytes(band));
          const std::span<char> other = other_.get(tile_bytes).first(first.size());
          reader_.read(copies[0], band, first.data());
          for (size_t i = 1; i < copies.size(); ++i) {
            reader_.read(copies[i], band, other.data());
            if (view_of(first) != view_of(other)) differs[i] = true;
            reader_.known_crcs().clear();
          }
        });
    reader_.finish();
  }

  Source& source_;
  BoxReader reader_;
  Buffer first_;
  Buffer other_;
};

}  // namespace

std::vector<Finding> list_replica_mismatches(Source& source,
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
  std::vector<std::optional<Mismatch>> mismatches(tasks.size());
  parallel_for(mine.end - mine.begin, source.budget().workers, [&](int worker, size_t index) {
    mismatches[mine.begin + index] =
        comparers.get(worker, source).compare(tasks[mine.begin + index]);
    progress.advance(task_bytes[mine.begin + index]);
  });
  source.settle();

  std::vector<Finding> found;
  const Entry* reported = nullptr;
  for (const std::optional<Mismatch>& mismatch : mismatches) {
    if (!mismatch || mismatch->odd.entry == reported) continue;
    reported = mismatch->odd.entry;
    const std::string& other_file = state_dict.file_of(mismatch->other.chunk()).name;
    const Finding finding = record_finding(
        state_dict, mismatch->odd,
        Fault(Code::replica_mismatch, "it differs from the copy in " + printable(other_file)));
    found.push_back(reported->agreement == Agreement::parameter ? finding : as_warning(finding));
  }
  std::vector<Finding> all;
  gather(*source.runtime().team, std::move(found), [&](const std::vector<Finding>& of_member) {
    all.insert(all.end(), of_member.begin(), of_member.end());
  });
  return broadcast(*source.runtime().team, std::move(all));
}

Findings compare_replicas(Source& source, const std::set<const Entry*>& skipped) {
  Findings findings;
  for (Finding& mismatch : list_replica_mismatches(source, skipped)) {
    findings.add(std::move(mismatch));
  }
  return findings;
}

}  // namespace shardkit
