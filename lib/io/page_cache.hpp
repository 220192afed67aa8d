/// Hints to the kernel's page cache; none can fail in a way that matters.
///
/// A job that cannot fit the cache gives its pages back as it goes. The same few are then used
/// again, which is quicker than having the kernel evict other programs' pages to find more.
#pragma once

#include "lib/io/file.hpp"

namespace shardkit {

/// Whether this many bytes, once read and written, would fill half of the memory that it may use.
[[nodiscard]] bool outgrows_page_cache(int64_t bytes);

/// Drops the pages of a range that was just read, unless it is so short that it may be a header.
void forget_read_pages(const File& file, ByteRange range);

/// Drops the pages that have reached the disk, and starts the write-back of the others.
void forget_written_pages(const File& file);

void start_write_back(const File& file);

}  // namespace shardkit
