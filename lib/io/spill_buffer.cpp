#include "lib/io/spill_buffer.hpp"

#include <algorithm>
#include <cstring>

#include "lib/base/huge_pages.hpp"
#include "lib/io/writable.hpp"

namespace shardkit {

SpillBuffer::SpillBuffer(const Runtime& runtime, int64_t memory_bytes)
    : memory_(buffer_.get(memory_bytes)), scratch_(*runtime.posix, runtime.scratch_folder) {
  prefer_huge_pages(memory_.data(), memory_.size());
}

int64_t SpillBuffer::bytes_in_memory(ByteRange range) const {
  return std::clamp<int64_t>(std::ssize(memory_) - range.offset, 0, range.length);
}

void SpillBuffer::write(int64_t offset, std::span<const std::string_view> parts) {
  const int64_t length = total_size(parts);
  const int64_t kept = bytes_in_memory({offset, length});
  for (const std::string_view part : cut_out(parts, {0, kept})) {
    offset += static_cast<int64_t>(part.copy(&memory_[offset], part.size()));
  }
  if (kept == length) return;
  {
    // The scratch file cannot be resized while it is read, so it gets any size that it may need at
    // once. Only what is written takes space.
    const std::lock_guard lock(mutex_);
    if (scratch_.size() == 0) scratch_.resize(size());
  }
  scratch_.write(offset - std::ssize(memory_), cut_out(parts, {kept, length - kept}));
}

void SpillBuffer::read_within(int64_t offset, std::span<char> into) const {
  const int64_t kept = bytes_in_memory({offset, std::ssize(into)});
  if (kept > 0) std::memcpy(into.data(), &memory_[offset], kept);
  if (kept == std::ssize(into)) return;
  scratch_.read(offset + kept - std::ssize(memory_), into.subspan(kept));
}

Slice SpillBuffer::slice(ByteRange range) const {
  if (range.offset + range.length > std::ssize(memory_)) return {*this, range};
  return Slice(view_of(memory_.subspan(range.offset, range.length)));
}

}  // namespace shardkit
