#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <cstdint>

namespace shardkit {

/// The system calls whose failure could cost data. Each behaves as its namesake does, errno too.
/// All file access goes through here, so that a test can fail or shorten any call.
class Posix {
 public:
  virtual ~Posix() = default;

  virtual int open(const char* path, int flags) const;
  virtual int close(int fd) const;
  virtual ssize_t pread(int fd, char* into, std::size_t count, std::int64_t offset) const;
  virtual ssize_t pwritev(int fd, const iovec* parts, int count, std::int64_t offset) const;
  virtual int fallocate(int fd, std::int64_t length) const;
  virtual int fsync(int fd) const;
  virtual int flock(int fd, int operation) const;
  virtual int mkdir(const char* path) const;
  /// `flags` are those of renameat2.
  virtual int rename(const char* from, const char* to, unsigned flags) const;
};

[[nodiscard]] const Posix& system_posix();

}  // namespace shardkit
