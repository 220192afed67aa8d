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
  /// Whether large reads gain by direct I/O.
  bool reads_direct = false;
  /// Whether large writes do, and are safe beside cached writes of other pages.
  bool writes_direct = false;
};

/// The file system that holds `path`, which exists.
[[nodiscard]] FileSystem file_system_of(const Posix& posix, const std::string& path);

}  // namespace shardkit
