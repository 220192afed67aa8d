#include "lib/copy/output_sums.hpp"

#include <algorithm>

#include "lib/base/gather.hpp"

namespace shardkit {

OutputSums::OutputSums(const CopyPlan& plan)
    : plan_(plan), crcs_(plan.slots.size()), losses_(plan.items.size()) {
  is_known_.reserve(plan.slots.size());
  for (const Slot& slot : plan.slots) is_known_.push_back(slot.data.length == 0 ? 1 : 0);
}

void OutputSums::set_crc(size_t slot, uint32_t crc) {
  crcs_[slot] = crc;
  is_known_[slot] = 1;
}

std::optional<uint32_t> OutputSums::add_part(size_t slot, ByteRange part, uint32_t crc) {
  const std::optional<uint32_t> whole =
      ledger_.add({slot, plan_.slots[slot].data.length}, part, crc);
  if (whole) set_crc(slot, *whole);
  return whole;
}

void OutputSums::add_losses(const CopyItem& item, const CastLosses& losses) {
  const std::lock_guard lock(losses_mutex_);
  losses_[&item - plan_.items.data()] += losses;
}

std::vector<size_t> OutputSums::finish_shared_slots(Team& team) {
  std::vector<size_t> slots;
  for (const CrcLedger::Sum& sum : ledger_.pool(team)) {
    set_crc(sum.range.id, sum.crc);
    slots.push_back(sum.range.id);
  }
  return slots;
}

void OutputSums::pool(Team& team) {
  finish_shared_slots(team);
  std::vector<CastLosses> of_team(losses_.size());
  gather(team, losses_, [&](const std::vector<CastLosses>& of_member) {
    for (size_t item = 0; item < of_member.size(); ++item) of_team[item] += of_member[item];
  });
  losses_ = std::move(of_team);

  // A member knows the CRCs of only its share of the slots, so it sends just those.
  std::vector<std::pair<size_t, uint32_t>> known;
  for (size_t slot = 0; slot < crcs_.size(); ++slot) {
    if (crcs_[slot] != 0) known.emplace_back(slot, crcs_[slot]);
  }
  gather(team, std::move(known), [&](const std::vector<std::pair<size_t, uint32_t>>& of_member) {
    for (const auto& [slot, crc] : of_member) crcs_.at(slot) = crc;
  });
}

void OutputSums::spread_crcs(Team& team) {
  crcs_ = broadcast(team, std::move(crcs_));
  std::ranges::fill(is_known_, 1);
}

}  // namespace shardkit
