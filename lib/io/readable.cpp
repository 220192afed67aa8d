#include "lib/io/readable.hpp"

#include <algorithm>
#include <cstring>

#include "lib/base/bytes.hpp"
#include "lib/base/huge_pages.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit {

void Readable::require_within(ByteRange range) const {
  if (!range_within(range, size())) {
    throw_damage("it points to {} bytes at byte {}, but has only {}", range.length, range.offset,
                 size());
  }
}

void Readable::read(int64_t offset, std::span<char> into) const {
  require_within({offset, std::ssize(into)});
  if (!into.empty()) read_within(offset, into);
}

std::string Readable::read(ByteRange range) const {
  require_within(range);
  std::string bytes;
  reserve_huge(bytes, range.length);
  bytes.resize(range.length);
  read(range.offset, bytes);
  return bytes;
}

std::string_view Readable::peek(int64_t offset, std::span<char> spare) const {
  if (const char* all = memory()) {
    require_within({offset, std::ssize(spare)});
    return {all + offset, spare.size()};
  }
  read(offset, spare);
  return view_of(spare);
}

void MemoryBytes::read_within(int64_t offset, std::span<char> into) const {
  bytes_.copy(into.data(), into.size(), offset);
}

void Zeros::read_within(int64_t /*offset*/, std::span<char> into) const {
  std::ranges::fill(into, '\0');
}

Slice::Slice(const Readable& whole, ByteRange range) : whole_(&whole), range_(range) {
  whole.require_within(range);
  if (const char* all = whole.memory()) memory_ = all + range.offset;
}

void Slice::read_within(int64_t offset, std::span<char> into) const {
  if (memory_ != nullptr) {
    std::memcpy(into.data(), memory_ + offset, into.size());
  } else {
    whole_->read(range_.offset + offset, into);
  }
}

void Splice::append(std::shared_ptr<const Readable> from, ByteRange range) {
  from->require_within(range);
  size_ += range.length;
  is_sequential_ = is_sequential_ || from->is_sequential();
  if (range.length > 0) segments_.push_back({size_, std::move(from), range});
}

void Splice::append(std::string bytes) {
  const ByteRange all{0, std::ssize(bytes)};
  append(std::make_shared<MemoryBytes>(std::move(bytes)), all);
}

void Splice::read_within(int64_t offset, std::span<char> into) const {
  auto segment =
      std::partition_point(segments_.begin(), segments_.end(),
                           [&](const Segment& candidate) { return candidate.end <= offset; });
  for (; !into.empty(); ++segment) {
    const int64_t left = segment->end - offset;
    const int64_t count = std::min(left, std::ssize(into));
    segment->from->read(segment->range.offset + segment->range.length - left, into.first(count));
    into = into.subspan(count);
    offset += count;
  }
}

std::string read_head(const Readable& bytes, int64_t count) {
  return bytes.read({0, std::min(count, bytes.size())});
}

void require_size_within(const Readable& bytes, int64_t limit_bytes) {
  if (bytes.size() > limit_bytes) {
    throw_damage(Code::limit, "its {} are past the limit of {}", format_bytes(bytes.size()),
                 format_bytes(limit_bytes));
  }
}

std::string read_all(const Readable& bytes, int64_t limit_bytes) {
  require_size_within(bytes, limit_bytes);
  return bytes.read({0, bytes.size()});
}

bool same_bytes(const Readable& a, const Readable& b) {
  constexpr int64_t kBlock = 64 * kKiB;
  if (a.size() != b.size()) return false;
  for (int64_t offset = 0; offset < a.size(); offset += kBlock) {
    const ByteRange block{offset, std::min(kBlock, a.size() - offset)};
    if (a.read(block) != b.read(block)) return false;
  }
  return true;
}

}  // namespace shardkit
