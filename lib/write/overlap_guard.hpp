/// Keeping a local target apart from what its job reads.
#pragma once

#include <set>
#include <string>

#include "lib/io/paths.hpp"
#include "lib/io/staging_paths.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Refuses a target that is, holds or lies in a source, by any link, or would be built in it. It
/// looks at the target once, so that a source costs one request unless the target exists.
class OverlapGuard {
 public:
  /// `shown` is the target as the user typed it.
  OverlapGuard(const StagingPaths& staging_paths, std::string shown);

  /// Each of these throws Error. Any thread may call them.
  void require_apart(const StateDict& source) const;
  /// `source` is one local file or folder.
  void require_apart(const std::string& source) const;

 private:
  [[nodiscard]] bool overlaps(const std::string& source) const;
  [[nodiscard]] bool target_holds(const std::string& path) const;
  [[noreturn]] void throw_overlap(const std::string& source) const;

  std::string shown_;
  std::optional<FileIdentity> target_;
  /// The target, the folders above it and its staging folder, as far as they exist.
  std::set<FileIdentity> around_target_;
};

}  // namespace shardkit
