/// The hidden paths at which a target's output is built, and whether it could be published from
/// there.
#pragma once

#include <string>
#include <string_view>

#include "lib/base/posix.hpp"

namespace shardkit {

// A source may lie in a staging folder or a backup, and must then not be cleared as a dead writer's
// leftovers. So the process notes the files that it reads. The list is global, since a job opens
// some of its inputs before its target is known. It holds only paths beneath a hidden name, so it
// is nearly always empty.

/// Every staging folder and every backup has this in its name.
inline constexpr std::string_view kHiddenMark = ".shardkit-";

[[nodiscard]] inline bool is_staging_or_backup(std::string_view name) {
  return name.starts_with('.') && name.find(kHiddenMark) != std::string_view::npos;
}

/// Call this for each local file that is opened to be read. May be called from any thread.
void note_input(const std::string& path);

/// Whether `hidden`, a staging folder, a backup or a path in one, is or holds a noted input.
[[nodiscard]] bool holds_input(const std::string& hidden);

/// The name of the staging folder where it lies inside its target.
inline constexpr std::string_view kInnerStaging = ".shardkit-staging";

struct StagingPaths {
  std::string target;
  /// The hidden folder that all writers to the target share.
  std::string staging;
  /// Where an earlier output waits while it is replaced without an atomic exchange.
  std::string backup;
  /// True if the target is a folder that must stay, so the output is built in it and moved up.
  bool fills_in_place = false;
};

/// Names the paths for `target`, which has passed resolve_target().
[[nodiscard]] StagingPaths make_staging_paths(const std::string& target, bool in_place);

/// As make_staging_paths(). It fills in place if the target is a folder that cannot be replaced by
/// another.
[[nodiscard]] StagingPaths choose_staging_paths(const Posix& posix, const std::string& target);

/// Whether `folder` holds nothing, its staging folder aside.
[[nodiscard]] bool is_vacant(const std::string& folder);

/// Throws Error if it is plain, without writing, that nothing could be published at the target.
void require_usable(const Posix& posix, const StagingPaths& paths, bool replaces);

/// Names how far a lock on a file in `folder` reaches. Two processes see each other's locks if they
/// get the same name. The name can be part of a file name.
[[nodiscard]] std::string lock_scope_of(const Posix& posix, const std::string& folder);

/// Whether the file system is of a kind that is known to write files only from start to end.
[[nodiscard]] bool writes_only_in_order(const Posix& posix, const std::string& folder);

}  // namespace shardkit
