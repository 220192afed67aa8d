#include "formats/pickle/spent_pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "lib/base/limits.hpp"

namespace shardkit::pickle {

SpentPages::SpentPages(std::span<char> pickled)
    : page_bytes_(sysconf(_SC_PAGESIZE)),
      first_page_(pickled.data() - reinterpret_cast<std::uintptr_t>(pickled.data()) % page_bytes_),
      is_kept_(page_of(pickled.data() + pickled.size()) + 1) {}

size_t SpentPages::page_of(const char* position) const {
  return (position - first_page_) / page_bytes_;
}

std::string_view SpentPages::keep(std::string_view bytes) {
  const size_t last = page_of(bytes.data() + bytes.size());
  for (size_t page = page_of(bytes.data()); page <= last; ++page) is_kept_[page] = true;
  return bytes;
}

void SpentPages::release_before(const char* position) {
  constexpr size_t kLeastBytes = 4 * kMiB;
  const size_t end = page_of(position);
  if (end < next_page_ + kLeastBytes / page_bytes_) return;
  while (next_page_ < end) {
    const size_t first = next_page_;
    while (next_page_ < end && is_kept_[next_page_] == is_kept_[first]) ++next_page_;
    if (is_kept_[first]) continue;
    madvise(first_page_ + first * page_bytes_, (next_page_ - first) * page_bytes_, MADV_DONTNEED);
  }
}

}  // namespace shardkit::pickle
