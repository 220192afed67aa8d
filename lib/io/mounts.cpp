#include "lib/io/mounts.hpp"

#include <algorithm>
#include <array>
#include <random>

#include "lib/base/text.hpp"

namespace shardkit {
namespace {

bool has_mount_option(const Mount& mount, std::string_view option) {
  return fmt::format(",{},", mount.options).find(fmt::format(",{},", option)) != std::string::npos;
}

bool serves_one_host(const Mount& mount) {
  constexpr std::array kTypes = {"ext2", "ext3", "ext4",  "xfs",    "btrfs",
                                 "zfs",  "f2fs", "tmpfs", "overlay"};
  return std::find(kTypes.begin(), kTypes.end(), mount.type) != kTypes.end();
}

}  // namespace

LockScope lock_scope_of(const Posix& posix, const std::string& folder) {
  const Mount mount = posix.mount_of(folder.c_str());
  if (serves_one_host(mount)) return {.name = "disk"};
  const bool is_nfs = mount.type == "nfs" || mount.type == "nfs4";
  if (is_nfs && has_mount_option(mount, "local_lock=none")) return {.name = "nfs"};
  if (mount.type == "lustre" && has_mount_option(mount, "flock")) return {.name = "lustre"};

  // Host names repeat among containers, but a kernel's boot id does not.
  std::string kernel = posix.boot_id();
  if (kernel.empty()) {
    std::random_device random;
    kernel = fmt::format("{:08x}{:08x}", random(), random());
  }
  return {.name = kernel, .ends_at_this_host = true};
}

bool writes_only_in_order(const Posix& posix, const std::string& folder) {
  const Mount mount = posix.mount_of(folder.c_str());
  return mount.type.starts_with("fuse") && mount.source == "mountpoint-s3";
}

}  // namespace shardkit
