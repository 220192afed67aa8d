#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "lib/base/crc.hpp"
#include "lib/copy/copy_plan.hpp"
#include "lib/numeric/cast.hpp"

namespace shardkit {

/// What a copy adds up as it goes: the CRC of each slot, and what each item's cast lost.
class OutputSums {
 public:
  /// `plan` must outlive the sums.
  explicit OutputSums(const CopyPlan& plan);

  /// Returns nothing until all of the slot's data has been counted.
  [[nodiscard]] std::optional<uint32_t> crc(size_t slot) const {
    return is_known_[slot] != 0 ? std::optional(crcs_[slot]) : std::nullopt;
  }

  /// Counts `part` of a slot's data, and returns the slot's CRC if it was the last. Any thread may
  /// add.
  std::optional<uint32_t> add_part(size_t slot, ByteRange part, uint32_t crc);
  void add_losses(const CopyItem& item, const CastLosses& losses);

  /// Collective. Gives the leader the slots that only the members together complete.
  std::vector<size_t> finish_shared_slots(Team& team);

  /// Collective. Gives the leader the CRC of every slot and the losses of every item.
  void pool(Team& team);
  /// Collective. After pool(), gives every member the leader's CRCs.
  void spread_crcs(Team& team);

  [[nodiscard]] const std::vector<uint32_t>& crcs() const { return crcs_; }
  [[nodiscard]] const std::vector<CastLosses>& losses() const { return losses_; }

 private:
  void set_crc(size_t slot, uint32_t crc);

  const CopyPlan& plan_;
  CrcLedger ledger_;
  std::vector<uint32_t> crcs_;
  /// These flags are bytes, since threads could not set neighbouring bits of a vector<bool> at
  /// once.
  std::vector<std::uint8_t> is_known_;
  std::mutex losses_mutex_;
  std::vector<CastLosses> losses_;
};

}  // namespace shardkit
