/// What one job learns of a state dict as it reads it.
///
/// Some facts lie only in the headers of records, such as that a tensor is transposed or is an
/// unknown subclass. A job learns them once and asks its Source. The job's own reads check the
/// CRCs, so nothing is read twice for that.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "lib/base/crc.hpp"
#include "lib/read/coverage_ledger.hpp"
#include "lib/state_dict/findings.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// How a pass over a state dict divides Resources among its threads. Sizes are for one thread.
struct Budget {
  int workers = 1;
  /// The number of workers that tasks are cut for, which may be more than `workers`.
  int planned_workers = 1;
  /// The most that any one buffer may hold.
  int64_t band_bytes = 0;
  /// The usual size of a band: one that stays in the cache, or that hides a slow store's latency.
  int64_t tile_bytes = 0;
  /// Below this, a read or write costs more as a request than for its bytes.
  int64_t request_bytes = 0;
  /// The memory for open zstd streams and decompressed records.
  int64_t stream_bytes = 0;
};

/// The memory that one thread needs to read the state dict.
[[nodiscard]] int64_t least_memory(const StateDict& state_dict);

/// Divides the runtime's memory and threads. Throws if the memory is too little for even one
/// thread.
[[nodiscard]] Budget make_budget(const StateDict& state_dict, const Runtime& runtime);

/// As make_budget(), with tasks and tiles that do not depend on the number of threads. It is for a
/// job whose sums are rounded tile by tile.
[[nodiscard]] Budget make_steady_budget(const StateDict& state_dict, const Runtime& runtime);

/// `budget` with bands as near to `wanted_bytes` as the memory allows, for a pass that holds no
/// other buffer of that size. It may have fewer workers, but its bands do not depend on their
/// number.
[[nodiscard]] Budget with_larger_bands(Budget budget, int64_t wanted_bytes,
                                       const StateDict& state_dict, const Resources& resources);

class UnpackedRecords;

enum class RecordState : std::uint8_t {
  unchecked,
  sound,
  no_checksum,
  waived,  ///< The job has chosen not to check the record, and tells its caller so.
};

/// How a tensor is stored, as the header of its first non-empty chunk tells.
struct StorageLayout {
  /// For a computed tensor, the strides tell only the order in which an input is stored.
  Shape strides;
  std::optional<Quantization> quantization;
  std::string wrapper_type;  ///< The wrapper subclass that holds the tensor, if one does.
  std::string foreign_type;  ///< See TensorHeader::foreign_type.

  /// Whether the tensor's values cannot be read, so that it can only be handled record by record.
  [[nodiscard]] bool is_foreign() const { return !foreign_type.empty(); }
};

/// A state dict while one job reads it, with the records that have proved sound so far. The job's
/// threads share it.
class Source {
 public:
  /// Both arguments must outlive the source.
  Source(const StateDict& state_dict, const Runtime& runtime);
  ~Source();

  [[nodiscard]] const StateDict& state_dict() const { return state_dict_; }
  [[nodiscard]] const Runtime& runtime() const { return runtime_; }
  [[nodiscard]] const Budget& budget() const { return budget_; }
  [[nodiscard]] const RequestPolicy& requests() const { return requests_; }

  /// Lets a job read two state dicts with one set of threads. Call this before any reading.
  void set_budget(const Budget& budget) { budget_ = budget; }

  [[nodiscard]] RecordState state(uint32_t record) const { return states_[record]; }
  void set_state(uint32_t record, RecordState state) { states_[record] = state; }

  /// Requires read_storage_layouts(). The layout is empty for an object, and for a tensor that was
  /// skipped there.
  [[nodiscard]] const StorageLayout& storage_layout_of(const Entry& entry) const {
    static const StorageLayout none;
    const std::unique_ptr<StorageLayout>& layout = layouts_.at(state_dict_.position_of(entry));
    return layout ? *layout : none;
  }
  /// The entry's stored strides if they are not in row-major order, and else an empty list.
  [[nodiscard]] Dims transposed_strides(const Entry& entry) const;
  [[nodiscard]] bool knows_storage_layouts() const { return !layouts_.empty(); }
  void set_storage_layouts(std::vector<std::unique_ptr<StorageLayout>> layouts) {
    layouts_ = std::move(layouts);
  }

  /// Whether a scan found tensors of floats inside the object that the record holds.
  [[nodiscard]] bool hides_floats(uint32_t record) const;
  void note_hidden_floats(uint32_t record);

  /// Whether a job may read some of the record's bytes twice, because several chunks lie in it or
  /// because it holds an input of a computed record.
  [[nodiscard]] bool is_shared(uint32_t record) const { return users_[record] > 1; }

  /// Marks the entry's records as shared. Call it before any of them is read, and while no thread
  /// reads.
  void expect_overlapping_reads(const Entry& entry);

  /// How many bytes of a stored record computations have asked for.
  [[nodiscard]] int64_t input_bytes(uint32_t record) const { return input_bytes_[record]; }
  void note_input_bytes(uint32_t record, int64_t bytes) { input_bytes_[record] += bytes; }

  /// The first chunk that lies in a record, which a finding about that record names.
  [[nodiscard]] ChunkRef first_chunk_in(uint32_t record) const;

  /// The longest gap between records that is better read through than skipped with another request.
  [[nodiscard]] int64_t short_gap_bytes() const { return budget_.request_bytes / 16; }
  /// The longest gap in a record that is better read through than skipped with another request.
  [[nodiscard]] int64_t short_gap_bytes(uint32_t record) const;

  /// The header of a shared record, once a thread has parsed and kept it.
  [[nodiscard]] std::optional<TensorHeader> kept_header(uint32_t record) const;
  void keep_header(uint32_t record, const TensorHeader& header);

  /// Returns null unless there are compressed records that chunks share.
  [[nodiscard]] UnpackedRecords* unpacked_records() const { return unpacked_.get(); }
  /// Streams shared records instead of unpacking them, which spares a job of one task the scratch
  /// space. Call this before any reading.
  void stream_shared_records();

  /// Counts `part` of a record's `data` as read with `crc`. Once the parts add up, the record is
  /// sound, or this throws a `checksum` Fault. Parts of one record must not overlap.
  void note_read(uint32_t record, const Checksummed& data, ByteRange part, uint32_t crc);

  /// As note_read(), for a record whose reads may overlap and leave gaps; a pass uses only one of
  /// the two for a record. `bytes` lie at `offset` in the data. `known` may learn their CRCs.
  void note_bytes(uint32_t record, const Checksummed& data, int64_t offset, std::string_view bytes,
                  KnownCrcs* known = nullptr);

  /// Collective. Ends a pass, and gives every member the states that all have learnt. It forgets
  /// the parts that note_read() got, and leaves those of note_bytes() with the leader.
  void settle();

  /// What is missing of the records that note_bytes() got parts of. Only the leader knows it, after
  /// settle().
  [[nodiscard]] std::vector<UnreadParts> unread_parts() const { return coverage_.unread_parts(); }

  /// Collective. Marks every record as unchecked again, after a pass that failed midway.
  void start_over();

  /// A warning that counts the records which were read but had no CRC, if there were any.
  [[nodiscard]] std::optional<Finding> no_checksum_warning(std::string_view consequence) const;

 private:
  void count_users();
  void expect_shared_compressed_records();
  void pool_states();

  const StateDict& state_dict_;
  const Runtime& runtime_;
  RequestPolicy requests_;
  Budget budget_;
  std::vector<std::atomic<RecordState>> states_;
  std::vector<std::uint8_t> users_;  ///< The chunks in each record, counted up to two.
  std::vector<std::atomic<int64_t>> input_bytes_;  ///< Empty if no record is computed.
  std::vector<std::unique_ptr<StorageLayout>> layouts_;
  mutable std::mutex mutex_;
  std::set<uint32_t> hiding_floats_;
  std::map<uint32_t, TensorHeader> headers_;
  CrcLedger ledger_;
  CoverageLedger coverage_;
  std::unique_ptr<UnpackedRecords> unpacked_;
};

/// Throws a `checksum` Fault if they differ.
void require_crc(uint32_t found, uint32_t recorded);

}  // namespace shardkit
