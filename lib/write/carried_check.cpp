#include "lib/write/carried_check.hpp"

#include <algorithm>

namespace shardkit {

CarriedCheck::CarriedCheck(const StateDict& state_dict, const Runtime& runtime)
    : source_(state_dict, runtime) {
  for (uint32_t number = 0; number < state_dict.record_count(); ++number) {
    const Record& record = state_dict.record(number);
    if (!record.bare || record.file == kNone || !state_dict.can_read(number)) continue;
    const DataFile& file = state_dict.file(record.file);
    if (!file.synthetic && !file.content->path().empty()) {
      records_[file.content->path()].push_back(number);
    }
  }
  for (auto& [path, records] : records_) {
    std::ranges::sort(records, {}, [&](uint32_t number) {
      const ByteRange stored = state_dict.record(number).stored;
      return std::pair(stored.offset, stored.length);
    });
  }
}

std::vector<std::string_view> CarriedCheck::paths() const {
  std::vector<std::string_view> paths;
  paths.reserve(records_.size());
  for (const auto& [path, records] : records_) paths.push_back(path);
  return paths;
}

void CarriedCheck::take(std::string_view path, int64_t offset, std::string_view bytes) {
  const StateDict& state_dict = source_.state_dict();
  const std::vector<uint32_t>& records = records_.at(path);
  const int64_t end = offset + std::ssize(bytes);
  auto next = std::ranges::partition_point(
      records, [&](uint32_t number) { return state_dict.record(number).stored.offset <= offset; });
  if (next != records.begin()) --next;
  for (; next != records.end() && state_dict.record(*next).stored.offset < end; ++next) {
    const Record& record = state_dict.record(*next);
    const int64_t first = std::max(offset, record.stored.offset);
    const int64_t last = std::min(end, record.stored.offset + record.stored.length);
    if (first >= last) continue;
    if (record.crc == 0) {
      source_.set_state(*next, RecordState::no_checksum);
      continue;
    }
    const std::optional<std::string> mismatch = refusal_of([&] {
      source_.note_bytes(*next, {{0, record.stored.length}, record.crc},
                         first - record.stored.offset, bytes.substr(first - offset, last - first));
    });
    if (mismatch) has_seen_damage_ = true;
  }
}

}  // namespace shardkit
