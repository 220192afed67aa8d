#pragma once

#include <atomic>
#include <cerrno>
#include <functional>
#include <string_view>

#include "lib/base/posix.hpp"

namespace shardkit::testing {

/// The real system calls, each of which `decide` may fail or cut short first.
class FaultyPosix : public Posix {
 public:
  static constexpr int kPass = 0;
  static constexpr int kCutShort = -1;

  /// Given the call's name, returns kPass, kCutShort or an errno.
  std::function<int(std::string_view call)> decide = [](std::string_view) { return kPass; };
  mutable std::atomic<std::int64_t> read_bytes = 0;
  mutable std::atomic<std::int64_t> written_bytes = 0;
  mutable std::atomic<std::int64_t> transfers = 0;

  int open(const char* path, int flags, mode_t mode) const override {
    return fails("open") ? -1 : Posix::open(path, flags, mode);
  }
  int close(int fd) const override { return Posix::close(fd) != 0 || fails("close") ? -1 : 0; }
  int fallocate(int fd, std::int64_t length) const override {
    return fails("fallocate") ? -1 : Posix::fallocate(fd, length);
  }
  int fsync(int fd) const override { return fails("fsync") ? -1 : Posix::fsync(fd); }
  int flock(int fd, int operation) const override {
    return fails("flock") ? -1 : Posix::flock(fd, operation);
  }
  int mkdir(const char* path, mode_t mode) const override {
    return fails("mkdir") ? -1 : Posix::mkdir(path, mode);
  }

  int rename(const char* from, const char* to, unsigned flags) const override {
    return fails(flags == 0 ? "rename" : "renameat2") ? -1 : Posix::rename(from, to, flags);
  }

  ssize_t pread(int fd, char* into, std::size_t count, std::int64_t offset) const override {
    const int verdict = decide("pread");
    if (is_error(verdict)) return -1;
    return counted(read_bytes,
                   Posix::pread(fd, into, verdict == kCutShort ? (count + 1) / 2 : count, offset));
  }

  ssize_t pwritev(int fd, const iovec* parts, int count, std::int64_t offset) const override {
    const int verdict = decide("pwritev");
    if (is_error(verdict)) return -1;
    const iovec half{parts[0].iov_base, (parts[0].iov_len + 1) / 2};
    return counted(written_bytes, verdict == kCutShort ? Posix::pwritev(fd, &half, 1, offset)
                                                       : Posix::pwritev(fd, parts, count, offset));
  }

 private:
  static bool is_error(int verdict) {
    if (verdict > 0) errno = verdict;
    return verdict > 0;
  }
  bool fails(std::string_view call) const { return is_error(decide(call)); }

  ssize_t counted(std::atomic<std::int64_t>& total, ssize_t bytes) const {
    total += bytes;
    ++transfers;
    return bytes;
  }
};

}  // namespace shardkit::testing
