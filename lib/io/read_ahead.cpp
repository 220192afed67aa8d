#include "lib/io/read_ahead.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace shardkit {
namespace {

std::pair<uintptr_t, int64_t> place_in(const Readable* file, ByteRange range) {
  return {reinterpret_cast<uintptr_t>(file), range.offset};
}

int64_t end_of_range(ByteRange range) { return range.offset + range.length; }

}  // namespace

std::span<char> ReadAhead::fetch(std::span<char> room, int64_t gap_bytes,
                                 const RequestPolicy& policy) {
  held_.clear();
  std::vector<Request> wanted = std::exchange(wanted_, {});
  std::ranges::sort(wanted, {}, [](const Request& one) { return place_in(one.file, one.range); });
  int64_t room_for_gaps = std::ssize(room);
  for (const Request& one : wanted) room_for_gaps -= one.range.length;

  std::vector<Request> requests;
  for (const Request& one : wanted) {
    Request* const last = requests.empty() ? nullptr : &requests.back();
    const bool is_same_file = last != nullptr && last->file == one.file;
    const int64_t gap = is_same_file ? one.range.offset - end_of_range(last->range) : 0;
    const bool joins = is_same_file && (gap <= 0 || gap <= std::min(gap_bytes, room_for_gaps));
    const int64_t more = std::max<int64_t>(0, one.range.length + (joins ? gap : 0));
    if (more > std::ssize(room)) break;
    if (joins) {
      last->range.length += more;
      room_for_gaps -= more - one.range.length;
    } else {
      requests.push_back({one.file, one.range, room.data()});
    }
    room = room.subspan(more);
  }
  policy.for_each(requests.size(), [&](size_t index) {
    const Request& request = requests[index];
    request.file->read(request.range.offset, std::span(request.bytes, request.range.length));
  });
  held_ = std::move(requests);
  return room;
}

const char* ReadAhead::find(const Readable& file, ByteRange range) const {
  const auto past =
      std::ranges::upper_bound(held_, place_in(&file, range), {},
                               [](const Request& one) { return place_in(one.file, one.range); });
  if (past == held_.begin()) return nullptr;
  const Request& request = *std::prev(past);
  const ByteRange within{range.offset - request.range.offset, range.length};
  if (request.file != &file || !range_within(within, request.range.length)) return nullptr;
  return request.bytes + within.offset;
}

void FileReadAhead::read_within(int64_t offset, std::span<char> into) const {
  if (const char* bytes = ahead_.find(file_, {offset, std::ssize(into)})) {
    std::memcpy(into.data(), bytes, into.size());
  } else {
    file_.read(offset, into);
  }
}

}  // namespace shardkit
