#include "lib/io/writable.hpp"

#include <algorithm>

namespace shardkit {

int64_t total_size(std::span<const std::string_view> parts) {
  int64_t length = 0;
  for (const std::string_view part : parts) length += std::ssize(part);
  return length;
}

std::vector<std::string_view> cut_out(std::span<const std::string_view> parts, ByteRange range) {
  std::vector<std::string_view> kept;
  int64_t offset = 0;
  for (const std::string_view part : parts) {
    const int64_t first = std::max(range.offset, offset);
    const int64_t last = std::min(range.offset + range.length, offset + std::ssize(part));
    if (first < last) kept.push_back(part.substr(first - offset, last - first));
    offset += std::ssize(part);
  }
  return kept;
}

}  // namespace shardkit
