#include "lib/io/page_cache.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "lib/base/cgroup.hpp"
#include "lib/base/limits.hpp"

namespace shardkit {

bool outgrows_page_cache(int64_t bytes) {
  static const int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const int64_t memory_bytes =
      std::min(installed, cgroup_limits().memory_bytes.value_or(installed));
  // Each byte is cached twice, as read and as written, so a quarter of the memory fills half of it.
  return bytes > memory_bytes / 4;
}

void forget_read_pages(const File& file, ByteRange range) {
  constexpr int64_t kShortestBytes = 128 * kKiB;
  // The kernel drops only pages that lie wholly in the range, and one may be this large.
  constexpr int64_t kLargestPage = 2 * kMiB;
  if (range.length < kShortestBytes) return;
  const int64_t begin = range.offset - range.offset % kLargestPage;
  posix_fadvise(file.fd(), begin, range.offset + range.length - begin, POSIX_FADV_DONTNEED);
}

void forget_written_pages(const File& file) { posix_fadvise(file.fd(), 0, 0, POSIX_FADV_DONTNEED); }

void start_write_back(const File& file) { sync_file_range(file.fd(), 0, 0, SYNC_FILE_RANGE_WRITE); }

}  // namespace shardkit
