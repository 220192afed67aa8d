#include "lib/read/source.hpp"

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/geometry/strided.hpp"
#include "lib/read/unpacked_records.hpp"

namespace shardkit {
namespace {

/// How many pieces the CoverageLedger may keep. It gets one for each chunk, since padding may
/// follow any chunk and a piece is smaller than a chunk's place in the index. The further pieces of
/// strided views get a sixteenth of the memory.
int64_t most_coverage_pieces(const StateDict& state_dict, const Resources& resources) {
  constexpr int64_t kBytesPerPiece = 64;
  int64_t count = resources.memory_bytes / 16 / kBytesPerPiece;
  for (const Entry* entry : state_dict.with_inputs(state_dict.entries())) {
    count += std::ssize(entry->chunks());
  }
  return count;
}

}  // namespace

Source::Source(const StateDict& state_dict, const Runtime& runtime)
    : state_dict_(state_dict),
      runtime_(runtime),
      is_remote_(state_dict.is_remote()),
      budget_(make_budget(state_dict, runtime)),
      states_(state_dict.record_count()),
      users_(state_dict.record_count()),
      input_bytes_(state_dict.computed_depth() > 0 ? state_dict.record_count() : 0),
      coverage_(most_coverage_pieces(state_dict, runtime), *runtime.team) {
  if (!state_dict.has_data()) {
    throw_cannot_run("{} is a plan: it holds no values", printable(state_dict.path()));
  }
  count_users();
  if (state_dict.has_zstd()) expect_shared_compressed_records();
}

Source::~Source() = default;

void Source::count_users() {
  for (const Entry& entry : state_dict_.entries()) {
    for_each_copy(entry, [&](ChunkRef ref) {
      const uint32_t record = ref.chunk().record;
      if (record != kNone && users_[record] < 2) ++users_[record];
    });
  }
  for (const Entry* input : state_dict_.inputs_of(state_dict_.entries())) {
    expect_overlapping_reads(*input);
  }
}

void Source::expect_overlapping_reads(const Entry& entry) {
  for_each_copy(entry, [&](ChunkRef ref) {
    if (ref.chunk().record != kNone) users_[ref.chunk().record] = 2;
  });
}

void Source::expect_shared_compressed_records() {
  for (const Entry* entry : state_dict_.with_inputs(state_dict_.entries())) {
    for_each_copy(*entry, [&](ChunkRef ref) {
      const uint32_t record = ref.chunk().record;
      if (record == kNone || !is_shared(record) || !entry->is_tensor ||
          state_dict_.record(record).codec == Codec::none) {
        return;
      }
      if (!unpacked_) unpacked_ = std::make_unique<UnpackedRecords>(runtime_, budget_);
      unpacked_->expect(record, entry->box_bytes(ref.box()));
    });
  }
}

Dims Source::transposed_strides(const Entry& entry) const {
  const Dims strides = form_of(entry).strides;
  // The form tells of the first chunk that has elements. Where its size is 1, a stride means
  // nothing.
  for (size_t i = 0; i < entry.boxes().size(); ++i) {
    if (!entry.boxes()[i].empty()) {
      return is_transposed(entry.boxes()[i].sizes(), strides) ? strides : Dims();
    }
  }
  return {};
}

void Source::stream_shared_records() { unpacked_.reset(); }

ChunkRef Source::first_chunk_in(uint32_t record) const {
  for (const Entry* entry : state_dict_.with_inputs(state_dict_.entries())) {
    std::optional<ChunkRef> first;
    for_each_copy(*entry, [&](ChunkRef ref) {
      if (!first && ref.chunk().record == record) first = ref;
    });
    if (first && !entry->unusable()) return *first;
  }
  throw std::logic_error("a record was read that no chunk lies in");
}

int64_t Source::short_gap_bytes(uint32_t record) const {
  // The gaps of a shared record hold other chunks, whose bytes would be read twice. Only a remote
  // store's delay is worth that.
  const bool is_thrifty = is_shared(record) && !is_remote_;
  return budget_.request_bytes / (is_thrifty ? 128 : 16);
}

std::optional<TensorHeader> Source::kept_header(uint32_t record) const {
  const std::lock_guard lock(mutex_);
  const auto found = headers_.find(record);
  return found == headers_.end() ? std::nullopt : std::optional(found->second);
}

void Source::keep_header(uint32_t record, const TensorHeader& header) {
  const std::lock_guard lock(mutex_);
  headers_.try_emplace(record, header);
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

void Source::note_bytes(uint32_t record, const Checksummed& data, int64_t offset,
                        std::string_view bytes, KnownCrcs* known) {
  if (state(record) != RecordState::unchecked) return;
  if (const std::optional<uint32_t> whole_crc = coverage_.add(record, data, offset, bytes, known)) {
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
  for (const uint32_t record : coverage_.pool(team)) states_[record] = RecordState::sound;
  if (team.size() > 1) pool_states();
  coverage_.forget_if([&](uint32_t record) { return state(record) != RecordState::unchecked; });
  if (unpacked_) unpacked_->release_all();
}

void Source::start_over() {
  settle();
  coverage_.forget_if([](uint32_t /*record*/) { return true; });
  for (std::atomic<RecordState>& state : states_) state = RecordState::unchecked;
}

void Source::pool_states() {
  Team& team = *runtime_.team;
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
