#include "lib/base/posix.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <sstream>

// The headers of kernels before 5.8 lack this, and a program built with them may run on a later
// one.
#ifndef STATX_ATTR_MOUNT_ROOT
#define STATX_ATTR_MOUNT_ROOT 0x2000
#endif

namespace shardkit {

int Posix::open(const char* path, int flags, mode_t mode) const {
  return ::open(path, flags | O_CLOEXEC, mode);
}

int Posix::close(int fd) const { return ::close(fd); }

ssize_t Posix::pread(int fd, char* into, std::size_t count, std::int64_t offset) const {
  return ::pread(fd, into, count, offset);
}

ssize_t Posix::pwritev(int fd, const iovec* parts, int count, std::int64_t offset) const {
  return ::pwritev(fd, parts, count, offset);
}

int Posix::fallocate(int fd, std::int64_t length) const { return ::fallocate(fd, 0, 0, length); }

int Posix::fsync(int fd) const { return ::fsync(fd); }

int Posix::flock(int fd, int operation) const { return ::flock(fd, operation); }

int Posix::mkdir(const char* path, mode_t mode) const { return ::mkdir(path, mode); }

int Posix::rename(const char* from, const char* to, unsigned flags) const {
  return flags == 0 ? std::rename(from, to) : ::renameat2(AT_FDCWD, from, AT_FDCWD, to, flags);
}

Mount Posix::mount_of(const char* path) const {
  struct stat status {};
  if (::stat(path, &status) != 0) return {};
  const std::string wanted =
      std::to_string(major(status.st_dev)) + ":" + std::to_string(minor(status.st_dev));
  // A row is "ID PARENT MAJOR:MINOR ... - TYPE SOURCE OPTIONS", with spaces in names escaped.
  std::ifstream table("/proc/self/mountinfo");
  for (std::string row; std::getline(table, row);) {
    std::istringstream fields(row);
    std::string field;
    std::string device;
    fields >> field >> field >> device;
    if (device != wanted) continue;
    while (fields && field != "-") fields >> field;
    Mount mount;
    fields >> mount.type >> mount.source >> mount.options;
    return mount;
  }
  return {};
}

FileSystemKind Posix::kind_of_file_system(const char* path) const {
  struct statfs status {};
  if (statfs(path, &status) != 0) return {};
  return {static_cast<std::uint32_t>(status.f_type), status.f_bsize};
}

bool Posix::is_mount_point(const char* path) const {
  struct statx own {};
  if (statx(AT_FDCWD, path, 0, STATX_TYPE, &own) != 0) return false;
  if ((own.stx_attributes_mask & STATX_ATTR_MOUNT_ROOT) != 0) {
    return (own.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
  }
  // Kernels before 5.8 do not tell. There, the sign is a device other than the parent's.
  struct stat parent {};
  return S_ISDIR(own.stx_mode) && ::stat((std::string(path) + "/..").c_str(), &parent) == 0 &&
         parent.st_dev != makedev(own.stx_dev_major, own.stx_dev_minor);
}

std::string Posix::boot_id() const {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

const Posix& system_posix() {
  static const Posix posix;
  return posix;
}

}  // namespace shardkit
