#include "lib/io/direct_io.hpp"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <random>

namespace shardkit {
namespace {

std::span<char> direct_buffer() {
  struct alignas(kDirectBufferBytes) HugePage {
    std::array<char, kDirectBufferBytes> bytes;
  };
  thread_local std::unique_ptr<HugePage> page;
  if (!page) {
    page = std::make_unique_for_overwrite<HugePage>();
    madvise(page.get(), sizeof(HugePage), MADV_HUGEPAGE);
  }
  return page->bytes;
}

}  // namespace

int64_t page_bytes() {
  static const int64_t bytes = sysconf(_SC_PAGESIZE);
  return bytes;
}

bool is_cold(const File& file, int64_t size) {
  constexpr int kSamples = 3;
  std::random_device random;
  for (int sample = 0; sample < kSamples; ++sample) {
    // A probe brings its page in, so a later job must not look at the same places.
    const int64_t offset = std::uniform_int_distribution<int64_t>(0, size - 1)(random);
    char byte = 0;
    const iovec into{&byte, 1};
    if (preadv2(file.fd(), &into, 1, offset, RWF_NOWAIT) < 0) return errno == EAGAIN;
  }
  return false;
}

void read_direct(const File& file, int64_t offset, std::span<char> into) {
  const std::span<char> buffer = direct_buffer();
  while (!into.empty()) {
    const int64_t skipped = offset % page_bytes();
    const int64_t count = std::min(std::ssize(into), std::ssize(buffer) - skipped);
    file.read(offset - skipped, buffer.first(round_up(skipped + count, page_bytes())),
              skipped + count);
    std::memcpy(into.data(), buffer.data() + skipped, count);
    into = into.subspan(count);
    offset += count;
  }
}

void write_direct(const File& file, int64_t offset, std::span<const std::string_view> parts) {
  const std::span<char> buffer = direct_buffer();
  size_t filled = 0;
  const auto flush = [&] {
    const std::string_view bytes(buffer.data(), filled);
    file.write(offset, {&bytes, 1});
    offset += std::ssize(bytes);
    filled = 0;
  };
  for (std::string_view part : parts) {
    while (!part.empty()) {
      const size_t count = part.copy(buffer.data() + filled, buffer.size() - filled);
      part.remove_prefix(count);
      filled += count;
      if (filled == buffer.size()) flush();
    }
  }
  flush();
}

}  // namespace shardkit
