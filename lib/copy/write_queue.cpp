#include "lib/copy/write_queue.hpp"

#include <algorithm>

namespace shardkit {

void WriteQueue::add(uint32_t file, int64_t offset, std::string_view bytes) {
  if (bytes.empty()) return;
  writes_.push_back({file, offset, bytes});
  // Counted twice, since a vector that grows by doubling can have twice the room that it uses.
  used_bytes_ += 2 * sizeof(Write);
  if (used_bytes_ > memory_bytes_) flush();
}

void WriteQueue::add_owned(uint32_t file, int64_t offset, std::string bytes) {
  used_bytes_ += static_cast<int64_t>(bytes.capacity());
  add(file, offset, owned_.emplace_back(std::move(bytes)));
}

size_t WriteQueue::end_of_run(size_t first) const {
  const uint32_t file = writes_[first].file;
  int64_t next_offset = writes_[first].offset;
  size_t end = first;
  while (end < writes_.size() && writes_[end].file == file && writes_[end].offset == next_offset) {
    next_offset += std::ssize(writes_[end].bytes);
    ++end;
  }
  return end;
}

void WriteQueue::write_run(size_t first, size_t end) {
  parts_.clear();
  for (size_t i = first; i < end; ++i) parts_.push_back(writes_[i].bytes);
  files_.write(writes_[first].file, writes_[first].offset, parts_);
}

void WriteQueue::flush() {
  std::sort(writes_.begin(), writes_.end(), [](const Write& a, const Write& b) {
    return std::tie(a.file, a.offset) < std::tie(b.file, b.offset);
  });
  // A file that another thread is writing is left for last, by when it is usually free.
  std::vector<size_t> put_off;
  for (size_t first = 0; first < writes_.size();) {
    const size_t end = end_of_run(first);
    if (files_.is_busy(writes_[first].file)) {
      put_off.push_back(first);
    } else {
      write_run(first, end);
    }
    first = end;
  }
  for (const size_t first : put_off) write_run(first, end_of_run(first));
  writes_.clear();
  owned_.clear();
  used_bytes_ = 0;
}

}  // namespace shardkit
