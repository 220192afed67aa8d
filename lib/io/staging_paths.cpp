#include "lib/io/staging_paths.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <mutex>
#include <random>
#include <set>

#include "lib/base/crc.hpp"
#include "lib/base/text.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/permissions.hpp"
#include "lib/io/store.hpp"

namespace shardkit {
namespace {

namespace fs = std::filesystem;

std::mutex hidden_inputs_mutex;
std::set<std::string> hidden_inputs;

/// Whether any folder on the way to `path`, or `path` itself, is `hidden`.
bool leads_through(fs::path path, const std::string& hidden) {
  std::error_code error;
  for (; path != path.parent_path(); path = path.parent_path()) {
    if (fs::equivalent(path, hidden, error)) return true;
  }
  return false;
}

namespace fs = std::filesystem;

std::string hidden_sibling(const std::string& target, std::string_view role) {
  // The result must still fit the 255 bytes of a file name.
  constexpr size_t kLongestName = 200;
  std::string name = name_of(target);
  if (name.size() > kLongestName) {
    name = fmt::format("{}{:x}", name.substr(0, kLongestName), crc_of(name));
  }
  return fs::path(parent_of(target)) / fmt::format(".{}{}{}", name, kHiddenMark, role);
}

/// If this returns false, errno tells why.
bool can_write_in(const std::string& folder) {
  return faccessat(AT_FDCWD, folder.c_str(), W_OK | X_OK, AT_EACCESS) == 0;
}

bool must_fill_in_place(const Posix& posix, const std::string& target) {
  std::error_code error;
  if (!fs::is_directory(target, error)) return false;
  if (posix.is_mount_point(target.c_str()) || !can_write_in(parent_of(target))) return true;
  if (!is_vacant(target) || !can_write_in(target)) return false;
  // A new folder in place of the working folder would leave the user's shell in a deleted one.
  if (fs::equivalent(target, ".", error)) return true;
  const bool has_entries_that_stay = !fs::is_empty(target);
  const std::optional<Ownership> ownership = Ownership::of(target);
  return has_entries_that_stay || (ownership && !ownership->can_be_given());
}

bool has_mount_option(const Mount& mount, std::string_view option) {
  return fmt::format(",{},", mount.options).find(fmt::format(",{},", option)) != std::string::npos;
}

bool serves_one_host(const Mount& mount) {
  constexpr std::array kTypes = {"ext2", "ext3", "ext4",  "xfs",    "btrfs",
                                 "zfs",  "f2fs", "tmpfs", "overlay"};
  return std::find(kTypes.begin(), kTypes.end(), mount.type) != kTypes.end();
}

}  // namespace

void note_input(const std::string& path) {
  std::error_code error;
  // Both count: the file itself, and the name by which it is reached, which may be a link.
  const fs::path named = fs::absolute(path, error);
  const fs::path real = fs::canonical(path, error);
  for (const fs::path& spelling : {named, real}) {
    if (spelling.native().find(kHiddenMark) == std::string::npos) continue;
    const std::lock_guard lock(hidden_inputs_mutex);
    hidden_inputs.insert(spelling);
  }
}

bool holds_input(const std::string& hidden) {
  const std::lock_guard lock(hidden_inputs_mutex);
  return std::any_of(hidden_inputs.begin(), hidden_inputs.end(),
                     [&](const std::string& input) { return leads_through(input, hidden); });
}

StagingPaths make_staging_paths(const std::string& target, bool in_place) {
  return {.target = target,
          .staging = in_place ? fmt::format("{}/{}", target, kInnerStaging)
                              : hidden_sibling(target, "staging"),
          .backup = hidden_sibling(target, "backup"),
          .fills_in_place = in_place};
}

StagingPaths choose_staging_paths(const Posix& posix, const std::string& target) {
  return make_staging_paths(target, must_fill_in_place(posix, target));
}

bool is_vacant(const std::string& folder) {
  const std::vector<std::string> names = list_names(folder);
  // A new volume has a lost+found, which is the file system's and not the user's.
  return std::all_of(names.begin(), names.end(), [](const std::string& name) {
    return name == kInnerStaging || name == "lost+found";
  });
}

void require_usable(const Posix& posix, const StagingPaths& paths, bool replaces) {
  const std::string folder = nearest_existing(parent_of(paths.staging));
  if (!can_write_in(folder)) throw_errno("write in", folder);
  if (writes_only_in_order(posix, folder)) {
    throw_cannot_run(
        "cannot write {}: its file system takes no writes at offsets; write to a local folder and "
        "copy that",
        printable(paths.target));
  }
  if (!replaces) return;
  const bool is_mount_point = posix.is_mount_point(paths.target.c_str());
  if (paths.fills_in_place || is_mount_point) {
    throw_cannot_run(
        "{} cannot be replaced in one step, since {}; empty it or write somewhere else",
        printable(paths.target),
        is_mount_point ? "it is a mount point" : "its parent cannot be written");
  }
  // Moving a folder to another parent changes its entry for "..".
  if (fs::is_directory(paths.target) && !can_write_in(paths.target)) {
    throw_errno("replace", paths.target);
  }
}

std::string lock_scope_of(const Posix& posix, const std::string& folder) {
  const Mount mount = posix.mount_of(folder.c_str());
  if (serves_one_host(mount)) return "disk";
  const bool is_nfs = mount.type == "nfs" || mount.type == "nfs4";
  if (is_nfs && has_mount_option(mount, "local_lock=none")) return "nfs";
  if (mount.type == "lustre" && has_mount_option(mount, "flock")) return "lustre";

  // Host names repeat among containers, but a kernel's boot id does not.
  std::string kernel = posix.boot_id();
  if (kernel.empty()) {
    std::random_device random;
    kernel = fmt::format("{:08x}{:08x}", random(), random());
  }
  return kernel;
}

bool writes_only_in_order(const Posix& posix, const std::string& folder) {
  const Mount mount = posix.mount_of(folder.c_str());
  return mount.type.starts_with("fuse") && mount.source == "mountpoint-s3";
}

}  // namespace shardkit
