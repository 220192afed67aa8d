#include "lib/support/posix.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

namespace shardkit {

int Posix::open(const char* path, int flags) const { return ::open(path, flags | O_CLOEXEC, 0666); }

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

int Posix::mkdir(const char* path) const { return ::mkdir(path, 0777); }

int Posix::rename(const char* from, const char* to, unsigned flags) const {
  return flags == 0 ? std::rename(from, to) : ::renameat2(AT_FDCWD, from, AT_FDCWD, to, flags);
}

const Posix& system_posix() {
  static const Posix posix;
  return posix;
}

}  // namespace shardkit
