#include "lib/read/waived_crcs.hpp"

#include <map>
#include <set>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// The stored records of the inputs that `entry` is computed from.
std::set<uint32_t> records_of_inputs(const StateDict& state_dict, const Entry& entry) {
  std::set<uint32_t> records;
  for (const Entry* input : state_dict.inputs_of({&entry, 1})) {
    for (const Chunk& chunk : input->chunks()) {
      if (chunk.record != kNone && state_dict.computed(chunk.record) == nullptr) {
        records.insert(chunk.record);
      }
    }
  }
  return records;
}

/// The stored records that a walk of `box` has read from.
std::set<uint32_t> records_read_for(const Source& source, const Entry& entry, BoxView box) {
  std::set<uint32_t> records;
  for_each_copy(entry, [&](ChunkRef chunk) {
    if (chunk.box().empty() || box.empty() || !crosses(chunk.box(), box)) return;
    if (source.state_dict().computed(chunk.chunk().record) == nullptr) {
      records.insert(chunk.chunk().record);
    }
  });
  for (const uint32_t record : records_of_inputs(source.state_dict(), entry)) {
    if (source.input_bytes(record) > 0) records.insert(record);
  }
  return records;
}

/// Whether a record is checked however little of it is wanted: it has up to 4 MiB of data, and
/// perhaps headers.
bool is_small_record(const Source& source, uint32_t record) {
  return source.state_dict().record(record).stored.length <= 4 * kMiB + 64 * kKiB;
}

}  // namespace

void waive_costly_records(Source& source, const Entry& entry) {
  constexpr int64_t kCheapBytes = 4 * kMiB;
  // A chunk with no view of its own is all of the tensor in its record, which is always checked.
  std::map<uint32_t, int64_t> used_bytes;
  for_each_copy(entry, [&](ChunkRef chunk) {
    const uint32_t record = chunk.chunk().record;
    if (record != kNone && chunk.has_own_view() &&
        source.state_dict().computed(record) == nullptr) {
      used_bytes[record] += entry.box_bytes(chunk.box());
    }
  });
  for (const uint32_t record : records_of_inputs(source.state_dict(), entry)) {
    used_bytes[record] += source.input_bytes(record);
  }

  std::vector<uint32_t> costly;
  int64_t costly_bytes = 0;
  for (const auto& [record, used] : used_bytes) {
    const int64_t rest = source.state_dict().record(record).stored.length - used;
    if (source.state(record) != RecordState::unchecked || rest <= used / 4) continue;
    if (used > 0 && is_small_record(source, record)) continue;
    costly.push_back(record);
    // The sum stops at the first byte too many, so that it cannot overflow.
    costly_bytes += std::min(rest, kCheapBytes + 1 - costly_bytes);
  }
  if (costly_bytes <= kCheapBytes) return;
  for (const uint32_t record : costly) source.set_state(record, RecordState::waived);
}

bool waive_all_but_small_records(Source& source, const Entry& entry, BoxView box) {
  const std::set<uint32_t> read = records_read_for(source, entry, box);
  bool has_small_ones = false;
  for (uint32_t record = 0; record < source.state_dict().record_count(); ++record) {
    if (source.state(record) != RecordState::unchecked) continue;
    if (read.contains(record) && is_small_record(source, record)) {
      has_small_ones = true;
    } else {
      source.set_state(record, RecordState::waived);
    }
  }
  return has_small_ones;
}

std::optional<Finding> unchecked_warning(const Source& source, const Entry& entry, BoxView box) {
  std::set<uint32_t> records = records_read_for(source, entry, box);
  std::erase_if(records, [&](uint32_t record) {
    const RecordState state = source.state(record);
    return state != RecordState::unchecked && state != RecordState::waived;
  });
  if (records.empty()) return std::nullopt;
  return make_finding(Code::unchecked,
                      {.key = entry.key,
                       .message = fmt::format(
                           "its data was not checked against the CRC of {}, of which only a part "
                           "was read",
                           count_of(std::ssize(records), "record"))});
}

}  // namespace shardkit
