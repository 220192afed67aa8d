#include "lib/io/permissions.hpp"

#include <sys/xattr.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <vector>

#include "lib/base/errors.hpp"
#include "lib/io/store.hpp"

namespace shardkit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kAccessList = "system.posix_acl_access";
constexpr const char* kDefaultList = "system.posix_acl_default";
constexpr auto kSameOwner = static_cast<uid_t>(-1);
constexpr auto kSameGroup = static_cast<gid_t>(-1);

/// What a copy of a file with this mode may allow. Its owner may always use it.
mode_t limit_of_mode(mode_t mode) { return (mode & ACCESSPERMS) | S_IRWXU; }

/// The same for the file at `path`. A missing one limits nothing.
mode_t limit_from(const std::string& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return ACCESSPERMS;
  return limit_of_mode(status.st_mode);
}

/// All the bits of each class of users that may enter a folder of this mode.
mode_t classes_that_enter(mode_t folder) {
  mode_t bits = S_IRWXU;
  if ((folder & S_IXGRP) != 0) bits |= S_IRWXG;
  if ((folder & S_IXOTH) != 0) bits |= S_IRWXO;
  return bits;
}

/// The bits of those who can get from `folder` to where `path` really is, which a link may put
/// beneath folders that are closed to them.
mode_t classes_that_reach(const std::string& path, const std::string& folder) {
  mode_t bits = ACCESSPERMS;
  std::error_code error;
  const fs::path real = fs::canonical(path, error);
  if (error) return bits;
  const std::string start = fs::weakly_canonical(folder).string() + "/";
  for (fs::path above = real.parent_path(); above != above.root_path();
       above = above.parent_path()) {
    if (start.starts_with(above.string() + "/")) break;
    bits &= classes_that_enter(limit_from(above));
  }
  return bits;
}

struct stat status_of(const std::string& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) throw_errno("look at", path);
  return status;
}

void set_mode(const std::string& path, mode_t mode) {
  if (::chmod(path.c_str(), mode & ALLPERMS) == 0) return;
  const bool keeps_no_modes = errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS;
  if (!keeps_no_modes) throw_errno("set the mode of", path);
}

void narrow_mode(const std::string& path, mode_t limit) {
  const mode_t mode = status_of(path).st_mode;
  const mode_t excess = mode & ACCESSPERMS & ~limit;
  if (excess != 0) set_mode(path, mode & ~excess);
}

/// Reads an access list. Returns an empty string if there is none.
std::string read_access_list(const std::string& path, const char* kind) {
  const ssize_t size = getxattr(path.c_str(), kind, nullptr, 0);
  if (size <= 0) return {};
  std::string list(size, '\0');
  if (getxattr(path.c_str(), kind, list.data(), list.size()) != size) {
    throw_errno("read the access list of", path);
  }
  return list;
}

/// An empty list removes the one that `path` may have inherited.
void write_access_list(const std::string& path, const char* kind, const std::string& list) {
  if (list.empty()) {
    removexattr(path.c_str(), kind);
  } else if (setxattr(path.c_str(), kind, list.data(), list.size(), 0) != 0) {
    throw_errno("set the access list of", path);
  }
}

}  // namespace

void ModeLimits::add_data_files(std::span<const std::string> paths, const RequestPolicy& policy) {
  std::atomic<mode_t> limit = files_;
  policy.for_each(paths.size(), [&](size_t i) {
    struct stat status {};
    if (::lstat(paths[i].c_str(), &status) != 0) return;
    limit &= S_ISLNK(status.st_mode)
                 ? limit_from(paths[i]) & classes_that_reach(paths[i], parent_of(paths[i]))
                 : limit_of_mode(status.st_mode);
  });
  files_ = limit;
}

void ModeLimits::add_data_folder(const std::string& path) { folders_ &= limit_from(path); }

void ModeLimits::add_copies(std::span<const Copy> copies, const RequestPolicy& policy) {
  std::map<std::string, Copy> with_folders;
  for (const auto& [name, path, folder] : copies) {
    with_folders[name] = {name, path, folder};
    std::string original = parent_of(path);
    for (std::string copy = parent_of(name); copy != "." && name_of(copy) == name_of(original);
         copy = parent_of(copy)) {
      with_folders[copy] = {copy, original, folder};
      original = parent_of(original);
    }
  }
  std::vector<std::pair<const Copy*, mode_t*>> limits;
  for (const auto& [name, copy] : with_folders) limits.emplace_back(&copy, &copies_[name]);
  policy.for_each(limits.size(), [&](size_t i) {
    const auto [copy, limit] = limits[i];
    *limit = limit_from(copy->path) & classes_that_reach(copy->path, copy->folder);
  });
}

mode_t ModeLimits::for_lone_file() const {
  // Where no folder of the output keeps people out as the source's did, the file must.
  return files_ & classes_that_enter(folders_);
}

void ModeLimits::apply(const std::string& output, bool keeps_top_mode,
                       const RequestPolicy& policy) const {
  if (!fs::is_directory(output)) {
    narrow_mode(output, for_lone_file());
    return;
  }
  narrow_mode(output, folders_);
  const mode_t for_files = keeps_top_mode ? for_lone_file() : files_;
  const std::vector<fs::directory_entry> items(fs::recursive_directory_iterator(output), {});
  policy.for_each(items.size(), [&](size_t i) {
    const fs::directory_entry& item = items[i];
    const mode_t limit = item.is_directory() ? folders_ : for_files;
    const auto copy = copies_.find(item.path().lexically_relative(output));
    narrow_mode(item.path(), copy == copies_.end() ? limit : limit & copy->second);
  });
}

std::optional<Ownership> Ownership::of(const std::string& path) {
  Ownership ownership;
  if (::stat(path.c_str(), &ownership.status_) != 0) return std::nullopt;
  ownership.access_list_ = read_access_list(path, kAccessList);
  ownership.default_list_ = read_access_list(path, kDefaultList);
  return ownership;
}

bool Ownership::can_be_given() const {
  const bool is_our_group = status_.st_gid == getegid() || group_member(status_.st_gid) != 0;
  return geteuid() == 0 || (status_.st_uid == geteuid() && is_our_group);
}

void Ownership::pass_down_through(const std::string& folder) const {
  if (!S_ISDIR(status_.st_mode)) return;
  write_access_list(folder, kDefaultList, default_list_);
  if ((status_.st_mode & S_ISGID) == 0) return;
  if (::chown(folder.c_str(), kSameOwner, status_.st_gid) == 0) set_mode(folder, S_ISGID | S_IRWXU);
}

void Ownership::give_to(const std::string& path) const {
  const bool keeps_group = status_of(path).st_gid == status_.st_gid ||
                           ::chown(path.c_str(), kSameOwner, status_.st_gid) == 0;
  mode_t mode = status_.st_mode;
  if (!keeps_group) {
    const mode_t others_as_group = (mode & S_IRWXO) << 3U;
    mode &= ~S_IRWXG | others_as_group;
  }
  write_access_list(path, kAccessList, access_list_);
  if (S_ISDIR(mode)) {
    write_access_list(path, kDefaultList, default_list_);
    mode |= S_IRWXU;
  }
  // Only root may give a file away. Anyone else becomes the owner of what they replace.
  const bool keeps_owner =
      status_.st_uid == geteuid() || ::chown(path.c_str(), status_.st_uid, kSameGroup) == 0;
  if (!keeps_owner) mode &= ~S_ISUID;
  set_mode(path, mode);
}

void Ownership::restore_owner_mode(const std::string& path) const {
  const mode_t lent = S_IRWXU & ~status_.st_mode;
  struct stat now {};
  if (!S_ISDIR(status_.st_mode) || lent == 0 || ::stat(path.c_str(), &now) != 0) return;
  // The output is published by now, so a failure here must not fail the job.
  ::chmod(path.c_str(), now.st_mode & ALLPERMS & ~lent);
}

}  // namespace shardkit
