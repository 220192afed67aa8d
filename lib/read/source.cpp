#include "lib/read/source.hpp"

#include <algorithm>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/geometry/strided.hpp"
#include "lib/io/direct_io.hpp"
#include "lib/read/compressed_records.hpp"

namespace shardkit {
namespace {

/// PyTorch's zstd streams each need a window of 2 MiB.
constexpr int64_t kLeastWithStreams = 8 * kMiB;

/// How many spans the CoverageLedger may keep. It gets one for each chunk, since padding may follow
/// any chunk and a span is smaller than a chunk's place in the index. The further spans of strided
/// views get a sixteenth of the memory.
int64_t most_coverage_spans(const StateDict& state_dict, const Resources& resources) {
  constexpr int64_t kBytesPerSpan = 64;
  int64_t count = resources.memory_bytes / 16 / kBytesPerSpan;
  for (const Entry* entry : state_dict.with_inputs(state_dict.entries())) {
    count += std::ssize(entry->chunks());
  }
  return count;
}

/// The policy that cuts a job's tasks, which is that of the slowest store that it reads or writes.
RequestPolicy policy_of_job(const StateDict& state_dict, const Runtime& runtime) {
  // Members may see one folder through different file systems, and must still cut the same tasks.
  const bool is_same_for_all = runtime.team->size() == 1 || state_dict.is_remote();
  return request_policy(is_same_for_all ? std::max(state_dict.latency(), runtime.latency)
                                        : runtime.latency);
}

/// What is left of a worker's memory beside its buffer for direct I/O. With too little for both, it
/// is so little that no request is long enough to need that buffer.
int64_t beside_direct_buffer(int64_t share, int64_t buffers) {
  return std::max(share - kDirectBufferBytes,
                  std::min(share, buffers * (kLeastDirectBytes - kKiB)));
}

}  // namespace

int64_t least_memory(const StateDict& state_dict) {
  return state_dict.has_zstd() ? kLeastWithStreams : kMiB;
}

Budget make_budget(const StateDict& state_dict, const Runtime& runtime) {
  // A worker holds a band, the records read ahead for it, and the band's cast and repacked forms.
  // The fifth share covers its small buffers and its queue of writes.
  constexpr int64_t kBuffersPerWorker = 5;
  const RequestPolicy policy = policy_of_job(state_dict, runtime);
  const int64_t least_share = least_memory(state_dict);

  if (runtime.memory_bytes < least_share) {
    throw_cannot_run("--memory is too small: reading {} needs at least {}",
                     printable(state_dict.path()), format_bytes(least_share));
  }
  int wanted = runtime.threads_of_team > 0 ? runtime.threads_of_team : thread_count(runtime);
  if (runtime.threads <= 0) wanted = std::max(wanted, policy.streams);

  Budget budget;
  budget.workers = static_cast<int>(std::min<int64_t>(wanted, runtime.memory_bytes / least_share));
  budget.planned_workers = budget.workers;
  const int64_t share = runtime.memory_bytes / budget.workers;
  budget.stream_bytes = state_dict.has_zstd() ? share / 2 : 0;
  // Each level of computed records takes two bands more.
  const int64_t buffers = kBuffersPerWorker + 2 * state_dict.computed_depth();
  int64_t for_buffers = share - budget.stream_bytes;
  if (policy.latency != Latency::memory) for_buffers = beside_direct_buffer(for_buffers, buffers);
  budget.band_bytes = for_buffers / buffers / kKiB * kKiB;
  budget.tile_bytes = std::min(policy.usual_bytes, budget.band_bytes);
  budget.request_bytes = std::min(policy.least_bytes, budget.band_bytes);
  return budget;
}

Budget make_steady_budget(const StateDict& state_dict, const Runtime& runtime) {
  constexpr int kSteadyWorkers = 16;
  const Budget usual = make_budget(state_dict, runtime);
  Runtime with_all_threads = runtime;
  with_all_threads.threads = std::max(kSteadyWorkers, policy_of_job(state_dict, runtime).streams);
  Budget budget = make_budget(state_dict, with_all_threads);
  if (usual.workers < budget.workers) {
    budget.workers = usual.workers;
    budget.stream_bytes = usual.stream_bytes;
  }
  return budget;
}

Budget with_larger_bands(Budget budget, int64_t wanted_bytes, const StateDict& state_dict,
                         const Resources& resources) {
  // Beside the band there are the records read ahead, and two bands for each level of computing.
  const int64_t buffers = 2 + 2 * state_dict.computed_depth();
  const int64_t for_buffers = resources.memory_bytes / (state_dict.has_zstd() ? 2 : 1);
  const int64_t band_bytes = std::min(wanted_bytes, for_buffers / buffers - 2 * budget.tile_bytes);
  if (band_bytes <= budget.band_bytes) return budget;
  budget.band_bytes = band_bytes;
  budget.workers = static_cast<int>(std::min<int64_t>(
      budget.workers, for_buffers / buffers / (band_bytes + 2 * budget.tile_bytes)));
  return budget;
}

Source::Source(const StateDict& state_dict, const Runtime& runtime)
    : state_dict_(state_dict),
      runtime_(runtime),
      requests_(request_policy(state_dict.latency(), runtime.threads)),
      budget_(make_budget(state_dict, runtime)),
      states_(state_dict.record_count()),
      users_(state_dict.record_count()),
      input_bytes_(state_dict.computed_depth() > 0 ? state_dict.record_count() : 0),
      coverage_(most_coverage_spans(state_dict, runtime), *runtime.team) {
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
  const Dims strides = storage_layout_of(entry).strides;
  // The layout describes the first chunk that has elements. Where its size is 1, a stride means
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
  // The gaps of a shared record hold other chunks, whose bytes would be read twice. Only a slow
  // store's latency is worth that.
  const bool is_thrifty = is_shared(record) && !requests_.is_slow();
  return short_gap_bytes() / (is_thrifty ? 8 : 1);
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
