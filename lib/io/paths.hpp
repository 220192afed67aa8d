/// Where local paths really lead.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace shardkit {

/// The absolute path of `target` with links resolved. The folders above it need not exist.
[[nodiscard]] std::string resolve_target(const std::string& target);

/// As resolve_target(), but throws if the target's folder does not exist.
[[nodiscard]] std::string resolve_in_existing_folder(const std::string& target);

/// `path` if it exists, else the closest folder above it that does.
[[nodiscard]] std::string nearest_existing(const std::string& path);

/// The folders that must be made for `folder` to exist, outermost first.
[[nodiscard]] std::vector<std::string> missing_folders(const std::string& folder);

/// The names of everything directly in `folder`, sorted.
[[nodiscard]] std::vector<std::string> list_names(const std::string& folder);

/// Removes `path` and all beneath it, read-only folders too, and follows no link. False if
/// something is left.
[[nodiscard]] bool remove_tree(const std::string& path);

/// A device and an inode. Unlike a name, they also see through bind mounts.
using FileIdentity = std::pair<std::uint64_t, std::uint64_t>;

/// What `path` leads to; nothing if that cannot be looked at.
[[nodiscard]] std::optional<FileIdentity> identity_of(const std::string& path);

/// The absolute path with links resolved, as far as it exists.
[[nodiscard]] std::string real_path(const std::string& path);

/// The identities of a real_path() and of the folders above it.
[[nodiscard]] std::set<FileIdentity> identities_up_from(std::string path);

/// Whether `inner` is `outer` or lies beneath it, by whatever links either is reached.
[[nodiscard]] bool path_contains(const std::string& outer, const std::string& inner);

/// Whether anything has that name, even a broken link.
[[nodiscard]] bool path_exists(const std::string& path);

/// Remembers where each link to a folder led when it was first followed. A trainer moves its
/// `latest` link at every save, and a job that is reading through it must stay with one step.
class PinnedLinks {
 public:
  /// `path`, with each link to a folder on the way to it replaced by its first target.
  [[nodiscard]] std::string resolve(const std::string& path);

 private:
  std::string resolve_folder(const std::string& folder);

  std::mutex mutex_;
  std::map<std::string, std::string> folders_;
};

}  // namespace shardkit
