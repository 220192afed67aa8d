/// What the type of a local file system says of how to use it.
#pragma once

#include <string>

#include "lib/base/posix.hpp"
#include "lib/base/requests.hpp"

namespace shardkit {

struct FileSystem {
  Latency latency = Latency::disk;
  /// Whether it admits one write through the page cache into a file at a time.
  bool writes_by_turns = false;
  /// Whether direct I/O of whole pages is quick, and safe beside cached I/O of other pages.
  bool has_direct_io = false;
};

/// The file system that holds `path`, which exists.
[[nodiscard]] FileSystem file_system_of(const Posix& posix, const std::string& path);

}  // namespace shardkit
