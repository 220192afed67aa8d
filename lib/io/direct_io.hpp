/// Reads and writes that pass by the page cache. Filling and emptying the cache takes most of the
/// processor time of a copy between disks, and evicts what other programs need.
///
/// The kernel wants such requests aligned to pages, so they go through a buffer of the thread's.
#pragma once

#include <span>
#include <string_view>

#include "lib/base/limits.hpp"
#include "lib/io/file.hpp"

namespace shardkit {

/// A shorter request gains more from the cache's reading ahead and writing behind.
constexpr int64_t kLeastDirectBytes = 192 * kKiB;
/// A smaller source file or output may as well stay in the cache for its next reader.
constexpr int64_t kLeastDirectTotalBytes = 32 * kMiB;
/// What a thread holds once it has made a direct request: one huge page, which is quick to pin.
constexpr int64_t kDirectBufferBytes = 2 * kMiB;

[[nodiscard]] int64_t page_bytes();

/// Whether some of a file of this size would have to come from the disk, judging by a sample.
[[nodiscard]] bool is_cold(const File& file, int64_t size);

/// As File::read(), for a file that was opened with O_DIRECT.
void read_direct(const File& file, int64_t offset, std::span<char> into);

/// As File::write(), for such a file. `parts` together are whole pages of it.
void write_direct(const File& file, int64_t offset, std::span<const std::string_view> parts);

}  // namespace shardkit
