#include "lib/io/shared_pages.hpp"

#include <algorithm>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"

namespace shardkit {
namespace {

/// A part of a page, on its way to the leader.
struct Fragment {
  uint32_t file = 0;
  int64_t offset = 0;
  std::string bytes;
};

auto wire_fields(Fragment& fragment) {
  return std::tie(fragment.file, fragment.offset, fragment.bytes);
}

}  // namespace

void SharedPageGuard::write(uint32_t file, int64_t offset,
                            std::span<const std::string_view> parts) {
  const int64_t end = offset + total_size(parts);
  const int64_t whole_begin = std::min(round_up(offset, page_bytes_), end);
  const int64_t whole_end = std::max(end - end % page_bytes_, whole_begin);
  // [whole_begin, whole_end) are the pages that this write fills; what lies outside them is held.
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
  const int64_t page_offset = offset - offset % page_bytes_;
  const std::pair where(file, page_offset);
  std::unique_lock lock(mutex_);
  Page& page = pages_[where];
  page.fragments.emplace(offset, bytes);
  page.filled += std::ssize(bytes);
  if (page.filled < page_bytes_) return;
  const auto full = pages_.extract(where);
  lock.unlock();
  std::vector<std::string_view> parts;
  for (const auto& [at, fragment] : full.mapped().fragments) parts.push_back(fragment);
  files_.write(file, page_offset, parts);
}

void SharedPageGuard::hand_over(Team& team) {
  std::vector<Fragment> mine;
  for (auto& [where, page] : pages_) {
    for (auto& [offset, bytes] : page.fragments) {
      mine.push_back({where.first, offset, std::move(bytes)});
    }
  }
  pages_.clear();
  gather(team, std::move(mine), [&](const std::vector<Fragment>& fragments) {
    for (const Fragment& fragment : fragments) {
      files_.write_bytes(fragment.file, fragment.offset, fragment.bytes);
    }
  });
}

}  // namespace shardkit
