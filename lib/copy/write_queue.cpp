#include "lib/copy/write_queue.hpp"

#include <algorithm>

namespace shardkit {

void WriteQueue::add(uint32_t file, int64_t offset, std::string_view bytes) {
  if (bytes.empty()) return;
  writes_.push_back({file, offset, bytes});
  used_bytes_ += 2 * sizeof(Write);
  if (used_bytes_ > memory_bytes_) flush();
}

void WriteQueue::add_owned(uint32_t file, int64_t offset, std::string bytes) {
  used_bytes_ += static_cast<int64_t>(bytes.capacity());
  add(file, offset, owned_.emplace_back(std::move(bytes)));
}

std::pair<size_t, bool> WriteQueue::write_run(size_t first, bool patient) {
  const uint32_t file = writes_[first].file;
  parts_.clear();
  size_t next = first;
  for (int64_t end = writes_[first].offset;
       next < writes_.size() && writes_[next].file == file && writes_[next].offset == end; ++next) {
    parts_.push_back(writes_[next].bytes);
    end += std::ssize(writes_[next].bytes);
  }
  if (patient && files_.is_busy(file)) return {next, false};
  files_.write(file, writes_[first].offset, parts_);
  return {next, true};
}

void WriteQueue::flush() {
  std::sort(writes_.begin(), writes_.end(), [](const Write& a, const Write& b) {
    return std::tie(a.file, a.offset) < std::tie(b.file, b.offset);
  });
  // A file that another thread is writing is left for last, by when it is usually free.
  std::vector<size_t> put_off;
  for (size_t first = 0; first < writes_.size();) {
    const auto [end, written] = write_run(first, /*patient=*/true);
    if (!written) put_off.push_back(first);
    first = end;
  }
  for (const size_t first : put_off) write_run(first, /*patient=*/false);
  writes_.clear();
  owned_.clear();
  used_bytes_ = 0;
}

}  // namespace shardkit
