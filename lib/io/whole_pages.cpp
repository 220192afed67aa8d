#include "lib/io/whole_pages.hpp"

#include <algorithm>
#include <utility>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/runtime.hpp"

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

void WholePages::write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) {
  const int64_t length = total_size(parts);
  const int64_t head_bytes = std::min(round_up(offset, page_bytes_) - offset, length);
  const int64_t tail_bytes = (length - head_bytes) % page_bytes_;
  const int64_t tail_at = length - tail_bytes;
  const Fragments first = hold(file, offset, cut_out(parts, {0, head_bytes}));
  const Fragments last = hold(file, offset + tail_at, cut_out(parts, {tail_at, tail_bytes}));

  std::vector<std::string_view> whole;
  for (const auto& [at, bytes] : first) whole.push_back(bytes);
  std::ranges::copy(cut_out(parts, {head_bytes, tail_at - head_bytes}), std::back_inserter(whole));
  for (const auto& [at, bytes] : last) whole.push_back(bytes);
  if (!whole.empty()) {
    files_.write(file, first.empty() ? offset + head_bytes : first.begin()->first, whole);
  }

  std::unique_lock lock(mutex_);
  const bool holds_too_much = most_pages_ && pages_.size() > *most_pages_;
  lock.unlock();
  if (holds_too_much) hand_over(solo_team());
}

WholePages::Fragments WholePages::hold(uint32_t file, int64_t offset,
                                       std::span<const std::string_view> parts) {
  if (parts.empty()) return {};
  std::string bytes;
  for (const std::string_view part : parts) bytes += part;
  const std::pair where(file, offset - offset % page_bytes_);
  const std::lock_guard lock(mutex_);
  Page& page = pages_[where];
  page.filled += std::ssize(bytes);
  page.fragments.emplace(offset, std::move(bytes));
  if (page.filled < page_bytes_) return {};
  return std::move(pages_.extract(where).mapped().fragments);
}

void WholePages::hand_over(Team& team) {
  std::unique_lock lock(mutex_);
  auto pages = std::exchange(pages_, {});
  lock.unlock();
  std::vector<Fragment> mine;
  for (auto& [where, page] : pages) {
    for (auto& [offset, bytes] : page.fragments) {
      const bool follows = !mine.empty() && mine.back().file == where.first &&
                           mine.back().offset + std::ssize(mine.back().bytes) == offset;
      if (!follows) mine.push_back({.file = where.first, .offset = offset});
      mine.back().bytes += std::exchange(bytes, {});
    }
  }
  gather(team, std::move(mine), [&](const std::vector<Fragment>& fragments) {
    requests().for_each(fragments.size(), [&](size_t i) {
      files_.write_bytes(fragments[i].file, fragments[i].offset, fragments[i].bytes);
    });
  });
}

}  // namespace shardkit
