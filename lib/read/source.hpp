#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <vector>

#include "lib/findings/blame.hpp"
#include "lib/findings/findings.hpp"
#include "lib/read/budget.hpp"
#include "lib/support/crc.hpp"

namespace shardkit {

enum class RecordState : std::uint8_t { unchecked, sound, no_checksum };

/// How a tensor is stored, as the header of its first non-empty chunk tells.
struct StoredForm {
  Shape strides;
  std::optional<Quantization> quantization;
  bool unwrapped = false;
  std::string foreign_type;  ///< As in TensorHeader.

  /// Whether its values cannot be read, so that it can only be handled record by record.
  [[nodiscard]] bool is_foreign() const { return !foreign_type.empty(); }
};

/// A checkpoint while one job reads it. It knows which records have proved sound, so that the
/// job's own reads serve to check them. Shared by the job's threads.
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

  /// Call learn_forms() first. The form is empty for an object and for a tensor that it skipped.
  [[nodiscard]] const StoredForm& form_of(const Entry& entry) const {
    return forms_.at(checkpoint_.position_of(entry));
  }
  void set_forms(std::vector<StoredForm> forms) { forms_ = std::move(forms); }

  /// Whether a scan found tensors of floats inside the object that the record holds.
  [[nodiscard]] bool hides_floats(uint32_t record) const;
  void note_hidden_floats(uint32_t record);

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
  std::vector<std::uint8_t> users_;  ///< The chunks in each record, counted up to two.
  std::vector<StoredForm> forms_;
  mutable std::mutex mutex_;
  std::set<uint32_t> hiding_floats_;
  CrcLedger ledger_;
};

/// Throws a `checksum` Fault if they differ.
void require_crc(uint32_t found, uint32_t recorded);

}  // namespace shardkit
