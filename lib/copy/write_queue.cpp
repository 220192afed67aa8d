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

void WriteQueue::flush() {
  std::sort(writes_.begin(), writes_.end(), [](const Write& a, const Write& b) {
    return std::tie(a.file, a.offset) < std::tie(b.file, b.offset);
  });
  for (auto next = writes_.begin(); next != writes_.end();) {
    const Write first = *next;
    parts_.clear();
    for (int64_t end = first.offset;
         next != writes_.end() && next->file == first.file && next->offset == end; ++next) {
      parts_.push_back(next->bytes);
      end += std::ssize(next->bytes);
    }
    files_.write(first.file, first.offset, parts_);
  }
  writes_.clear();
  owned_.clear();
  used_bytes_ = 0;
}

}  // namespace shardkit
