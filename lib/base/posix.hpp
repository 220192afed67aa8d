#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <cstdint>
#include <string>

namespace shardkit {

/// The modes that leave it to the umask who may use a new file or folder.
inline constexpr mode_t kAnyFileMode = 0666;
inline constexpr mode_t kAnyFolderMode = 0777;

/// A row of the table of mounts.
struct Mount {
  std::string type;
  std::string source;
  std::string options;  ///< The file system's own options, separated by commas.
};

/// What statfs() tells of a file system.
struct FileSystemKind {
  std::uint32_t magic = 0;
  std::int64_t block_bytes = 0;
};

/// The system calls whose failure could cost data. Each behaves as its namesake does, errno too.
/// Checkpoints are read and written through here, so that a test can fail or shorten these calls.
class Posix {
 public:
  virtual ~Posix() = default;

  virtual int open(const char* path, int flags, mode_t mode) const;
  virtual int close(int fd) const;
  virtual ssize_t pread(int fd, char* into, std::size_t count, std::int64_t offset) const;
  virtual ssize_t pwritev(int fd, const iovec* parts, int count, std::int64_t offset) const;
  virtual int fallocate(int fd, std::int64_t length) const;
  virtual int fsync(int fd) const;
  virtual int flock(int fd, int operation) const;
  virtual int mkdir(const char* path, mode_t mode) const;
  /// `flags` are those of renameat2.
  virtual int rename(const char* from, const char* to, unsigned flags) const;

  // These ask the kernel for facts. Each returns an empty value or false if the kernel cannot tell.

  [[nodiscard]] virtual Mount mount_of(const char* path) const;
  [[nodiscard]] virtual FileSystemKind kind_of_file_system(const char* path) const;
  [[nodiscard]] virtual bool is_mount_point(const char* path) const;
  /// An id that differs between hosts, and between two boots of one.
  [[nodiscard]] virtual std::string boot_id() const;
};

[[nodiscard]] const Posix& system_posix();

}  // namespace shardkit
