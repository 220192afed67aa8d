#include "lib/io/shared_pages.hpp"

#include <algorithm>

#include "lib/support/bytes.hpp"
#include "lib/support/limits.hpp"

namespace shardkit {

void SharedPageGuard::write(uint32_t file, int64_t offset,
                            std::span<const std::string_view> parts) {
  int64_t end = offset;
  for (const std::string_view part : parts) end += std::ssize(part);
  const int64_t whole_begin = std::min(round_up(offset, page_bytes_), end);
  const int64_t whole_end = std::max(end - end % page_bytes_, whole_begin);
  std::vector<std::string_view> whole;
  for (const std::string_view part : parts) {
    const int64_t first = std::clamp<int64_t>(whole_begin - offset, 0, std::ssize(part));
    const int64_t last = std::clamp<int64_t>(whole_end - offset, 0, std::ssize(part));
    hold(file, offset, part.substr(0, first));
    if (last > first) whole.push_back(part.substr(first, last - first));
    hold(file, offset + last, part.substr(last));
    offset += std::ssize(part);
  }
  if (!whole.empty()) files_.write(file, whole_begin, whole);
}

void SharedPageGuard::hold(uint32_t file, int64_t offset, std::string_view bytes) {
  if (bytes.empty()) return;
  const std::pair where(file, offset - offset % page_bytes_);
  std::unique_lock lock(mutex_);
  Page& page = pages_[where];
  page.fragments.emplace(offset, bytes);
  page.filled += std::ssize(bytes);
  if (page.filled < page_bytes_) return;
  const auto full = pages_.extract(where);
  lock.unlock();
  std::vector<std::string_view> parts;
  for (const auto& [at, fragment] : full.mapped().fragments) parts.push_back(fragment);
  files_.write(file, where.second, parts);
}

void SharedPageGuard::hand_over(Team& team) {
  std::string mine;
  for (const auto& [where, page] : pages_) {
    for (const auto& [offset, fragment] : page.fragments) {
      append(mine, where.first);
      append(mine, offset);
      append_sized(mine, fragment);
    }
  }
  pages_.clear();
  team.collect(mine, [&](std::string_view message) {
    for (ByteReader reader(message, "a message"); !reader.done();) {
      const auto file = reader.take<uint32_t>();
      const auto offset = reader.take<int64_t>();
      files_.write_bytes(file, offset, reader.take_sized());
    }
  });
}

}  // namespace shardkit
