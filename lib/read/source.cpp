#include "lib/read/source.hpp"

#include "lib/support/gather.hpp"
#include "lib/text/format.hpp"

namespace shardkit {

Source::Source(const Checkpoint& checkpoint, const Runtime& runtime)
    : checkpoint_(checkpoint),
      runtime_(runtime),
      budget_(make_budget(checkpoint, runtime)),
      states_(checkpoint.record_count()),
      users_(checkpoint.record_count()) {
  if (!checkpoint.has_data()) {
    throw_cannot_run("{} is a plan: it holds no values", printable(checkpoint.path()));
  }
  for (const Entry& entry : checkpoint.entries()) {
    for_each_copy(entry, [&](ChunkRef ref) {
      const uint32_t record = ref.chunk().record;
      if (record != kNone && users_[record] < 2) ++users_[record];
    });
  }
}

void require_crc(uint32_t found, uint32_t recorded) {
  if (found != recorded) {
    throw_damage(Code::checksum, "its data has CRC {:08x}, but {:08x} was recorded", found,
                 recorded);
  }
}

void Source::note_read(uint32_t record, const Checksummed& data, ByteRange part, uint32_t crc) {
  const std::optional<uint32_t> whole_crc =
      ledger_.add({record, data.bytes.length, data.crc}, part, crc);
  if (whole_crc) {
    require_crc(*whole_crc, data.crc);
    set_state(record, RecordState::sound);
  }
}

bool Source::hides_floats(uint32_t record) const {
  const std::lock_guard lock(mutex_);
  return hiding_floats_.contains(record);
}

void Source::note_hidden_floats(uint32_t record) {
  const std::lock_guard lock(mutex_);
  hiding_floats_.insert(record);
}

void Source::settle() {
  Team& team = *runtime_.team;
  for (const CrcLedger::Sum& sum : ledger_.pool(team)) {
    // On a mismatch the record stays unchecked. It is then read again whole, which reports it.
    if (sum.crc == sum.range.expected) states_[sum.range.id] = RecordState::sound;
  }
  if (team.size() == 1) return;
  using Knowledge = std::pair<std::vector<RecordState>, std::vector<uint32_t>>;
  const auto known = [&] {
    return Knowledge({states_.begin(), states_.end()},
                     {hiding_floats_.begin(), hiding_floats_.end()});
  };
  const auto learn = [&](const Knowledge& news) {
    const auto& [states, hiding_floats] = news;
    for (size_t record = 0; record < states.size(); ++record) {
      if (states[record] != RecordState::unchecked) states_[record] = states[record];
    }
    hiding_floats_.insert(hiding_floats.begin(), hiding_floats.end());
  };
  gather(team, known(), learn);
  learn(broadcast(team, known()));
}

std::optional<Finding> Source::no_checksum_warning(std::string_view consequence) const {
  int64_t count = 0;
  for (const RecordState state : states_) count += state == RecordState::no_checksum ? 1 : 0;
  if (count == 0) return std::nullopt;
  return make_finding(Code::no_checksum,
                      {.message = fmt::format("there is no CRC for {}, {}",
                                              count_of(count, "record"), consequence)});
}

}  // namespace shardkit
