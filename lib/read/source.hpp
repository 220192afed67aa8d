#pragma once

#include <atomic>
#include <vector>

#include "lib/model/findings.hpp"
#include "lib/read/budget.hpp"
#include "lib/support/crc.hpp"

namespace shardkit {

enum class RecordState : std::uint8_t { unchecked, sound, no_checksum };

/// A checkpoint while one job reads it. It knows which records have proved sound, so that checking
/// rides on the reads that the job makes anyway. Shared by the job's threads.
class Source {
 public:
  /// Both must outlive the source.
  Source(const Checkpoint& checkpoint, const Runtime& runtime);

  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  [[nodiscard]] const Runtime& runtime() const { return runtime_; }
  [[nodiscard]] const Budget& budget() const { return budget_; }

  /// For a job that reads two checkpoints with one set of threads. Call it before any reading.
  void set_budget(const Budget& budget) { budget_ = budget; }

  [[nodiscard]] RecordState state(uint32_t record) const { return states_[record]; }
  void set_state(uint32_t record, RecordState state) { states_[record] = state; }

  /// Whether several chunks lie in the record, so that a job may read some of its bytes twice.
  [[nodiscard]] bool is_shared(uint32_t record) const { return users_[record] > 1; }

  /// Counts `part` of a record's `data` as read with `crc`. Once the parts add up, the record is
  /// sound, or this throws a `checksum` Fault. Parts of one record must not overlap.
  void note_read(uint32_t record, const Checksummed& data, ByteRange part, uint32_t crc);

  /// Collective. Ends a pass: gives every member what all have learnt, and forgets partial reads.
  void settle();

  /// A warning that counts the records which were read but had no CRC, if there were any.
  [[nodiscard]] std::optional<Finding> no_checksum_warning(std::string_view consequence) const;

 private:
  const Checkpoint& checkpoint_;
  const Runtime& runtime_;
  Budget budget_;
  std::vector<std::atomic<RecordState>> states_;
  std::vector<std::uint8_t> users_;
  CrcLedger ledger_;
};

/// Throws a `checksum` Fault if they differ.
void require_crc(uint32_t found, uint32_t recorded);

}  // namespace shardkit
