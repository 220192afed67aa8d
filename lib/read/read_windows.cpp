#include "lib/read/read_windows.hpp"

#include <algorithm>

namespace shardkit {

/// Extends `window` over `next`, if that starts within it or soon after it.
bool ReadWindows::absorb(Window& window, const Window& next) const {
  if (next.record != window.record || next.begin < window.begin ||
      next.begin - window.end > source_.short_gap_bytes(window.record)) {
    return false;
  }
  // A longer window would save few requests, and might find no room.
  if (next.begin >= window.end && next.end - window.begin > source_.budget().tile_bytes) {
    return false;
  }
  window.end = std::max(window.end, next.end);
  window.used_bytes += next.used_bytes;
  window.part_count += next.part_count;
  return true;
}

/// A part that is alone is better read straight to where it goes.
bool ReadWindows::is_worth_reading(const Window& window) const {
  const int64_t unused_bytes = window.end - window.begin - window.used_bytes;
  return window.part_count > 1 &&
         unused_bytes <= window.part_count * source_.short_gap_bytes(window.record);
}

void ReadWindows::want(ChunkRef chunk, ByteRange range, int64_t used_bytes) {
  constexpr size_t kMostWanted = 1 << 14;
  const Window next{.record = chunk.chunk().record,
                    .begin = range.offset,
                    .end = range.offset + range.length,
                    .chunk = chunk,
                    .used_bytes = used_bytes};
  // Parts mostly come in the order in which they lie, so joining them at once keeps the list short.
  const auto last = last_wanted_.find(next.record);
  if (last != last_wanted_.end() && absorb(wanted_[last->second], next)) return;
  if (wanted_.size() == kMostWanted) return;
  last_wanted_[next.record] = wanted_.size();
  wanted_.push_back(next);
}

void ReadWindows::fill(std::span<char> room, const Fetch& fetch) {
  std::vector<Window> wanted = std::move(wanted_);
  clear();
  std::sort(wanted.begin(), wanted.end(), [](const Window& a, const Window& b) {
    return std::tie(a.record, a.begin) < std::tie(b.record, b.begin);
  });
  for (size_t next = 0; next < wanted.size();) {
    Window window = wanted[next];
    ++next;
    while (next < wanted.size() && absorb(window, wanted[next])) ++next;
    const int64_t length = window.end - window.begin;
    if (!is_worth_reading(window) || length > std::ssize(room)) continue;
    fetch(window.chunk, window.begin, room.first(length));
    window.bytes = room.data();
    filled_.push_back(window);
    room = room.subspan(length);
  }
}

const char* ReadWindows::find(uint32_t record, ByteRange range) const {
  const auto past = std::partition_point(filled_.begin(), filled_.end(), [&](const Window& other) {
    return std::tie(other.record, other.begin) <= std::tie(record, range.offset);
  });
  if (past == filled_.begin()) return nullptr;
  const Window& window = *std::prev(past);
  if (window.record != record || range.offset + range.length > window.end) return nullptr;
  return window.bytes + (range.offset - window.begin);
}

void ReadWindows::clear() {
  wanted_.clear();
  last_wanted_.clear();
  filled_.clear();
}

}  // namespace shardkit
