/// A library for LD_PRELOAD. Of the calls by which a program changes files, number FAULT_AT raises
/// the signal FAULT_SIGNAL, or fails if that is 0. It first makes the folder FAULT_MARK. If
/// FAULT_IN_READS is set, the calls that read a file or a folder are counted instead.
#include <dlfcn.h>
#include <sys/types.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>

namespace {

template <class Result, class... Args>
Result call_real(const char* name, Args... args) {
  return reinterpret_cast<Result (*)(Args...)>(dlsym(RTLD_NEXT, name))(args...);
}

long number_in(const char* variable) { return std::strtol(std::getenv(variable), nullptr, 0); }

bool should_fail() {
  // <atomic> would bring in the C library's own declarations of the functions below.
  static long calls = 0;
  if (__atomic_fetch_add(&calls, 1, __ATOMIC_SEQ_CST) != number_in("FAULT_AT")) return false;
  call_real<int>("mkdir", std::getenv("FAULT_MARK"), mode_t{0700});
  const auto signal = static_cast<int>(number_in("FAULT_SIGNAL"));
  if (signal != 0) std::raise(signal);
  return signal == 0;
}

bool counts_reads() { return std::getenv("FAULT_IN_READS") != nullptr; }

template <class Result, class... Args>
Result intercept(const char* name, Args... args) {
  if (counts_reads() || !should_fail()) return call_real<Result>(name, args...);
  errno = EIO;
  return -1;
}

template <class Result, class... Args>
Result intercept_read(const char* name, Result failure, Args... args) {
  if (!counts_reads() || !should_fail()) return call_real<Result>(name, args...);
  errno = EIO;
  return failure;
}

}  // namespace

extern "C" {

// The C library's headers have declared pread, and may have defined it, so this has another name.
ssize_t failing_pread(int fd, void* into, size_t count, off_t offset) __asm__("pread");

ssize_t failing_pread(int fd, void* into, size_t count, off_t offset) {
  return intercept_read<ssize_t>("pread", -1, fd, into, count, offset);
}

void* opendir(const char* path) { return intercept_read<void*>("opendir", nullptr, path); }

ssize_t pwritev(int fd, const void* parts, int count, off_t offset) {
  return intercept<ssize_t>("pwritev", fd, parts, count, offset);
}

int fallocate(int fd, int mode, off_t offset, off_t length) {
  return intercept<int>("fallocate", fd, mode, offset, length);
}

int fsync(int fd) { return intercept<int>("fsync", fd); }

int mkdir(const char* path, mode_t mode) { return intercept<int>("mkdir", path, mode); }

int rename(const char* from, const char* to) { return intercept<int>("rename", from, to); }

int renameat2(int from_folder, const char* from, int to_folder, const char* to, unsigned flags) {
  return intercept<int>("renameat2", from_folder, from, to_folder, to, flags);
}
}
