/// What the table of mounts says of the file system that holds a folder.
#pragma once

#include <string>

#include "lib/base/posix.hpp"

namespace shardkit {

/// How far a file lock reaches.
struct LockScope {
  /// Two processes see each other's locks if this is the same for both. It can be in a file name.
  std::string name;
  /// Other hosts may write to the file system and not see the lock.
  bool ends_at_this_host = false;
};

[[nodiscard]] LockScope lock_scope_of(const Posix& posix, const std::string& folder);

/// Whether the file system is of a kind that is known to write files only from start to end.
[[nodiscard]] bool writes_only_in_order(const Posix& posix, const std::string& folder);

}  // namespace shardkit
