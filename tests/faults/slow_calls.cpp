/// A library for LD_PRELOAD. It makes the folder SLOW_FOLDER look like NFS, and each request for a
/// path beneath it wait SLOW_MICROSECONDS. At the end it writes three numbers to the file
/// SLOW_COUNTS: the requests, the most that waited one after another, and the most that waited at
/// once.
#include <dlfcn.h>
#include <linux/magic.h>
#include <sys/types.h>
#include <sys/vfs.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <string_view>

namespace {

template <class Result, class... Args>
Result call_real(const char* name, Args... args) {
  return reinterpret_cast<Result (*)(Args...)>(dlsym(RTLD_NEXT, name))(args...);
}

// <atomic> would bring in the C library's own declarations of the functions below.
long add(long& counter, long amount) {
  return __atomic_add_fetch(&counter, amount, __ATOMIC_SEQ_CST);
}

void raise_to(long& counter, long value) {
  long seen = add(counter, 0);
  while (seen < value && !__atomic_compare_exchange_n(&counter, &seen, value, false,
                                                      __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
  }
}

long requests = 0;
long in_a_row = 0;
long waiting = 0;
long most_waiting = 0;
std::array<bool, 1 << 20> is_slow_descriptor;

bool is_slow(const char* path) {
  return std::string_view(path).starts_with(std::getenv("SLOW_FOLDER"));
}
bool is_slow(int fd) { return fd >= 0 && is_slow_descriptor.at(fd); }

void wait_for_server() {
  const long place = add(in_a_row, 0) + 1;
  add(requests, 1);
  raise_to(most_waiting, add(waiting, 1));
  const timespec delay{0, 1000 * std::strtol(std::getenv("SLOW_MICROSECONDS"), nullptr, 0)};
  if (delay.tv_nsec > 0) nanosleep(&delay, nullptr);
  add(waiting, -1);
  raise_to(in_a_row, place);
}

/// Makes a call whose first argument is a path or a descriptor.
template <class Result, class File, class... Args>
Result request(const char* name, File file, Args... args) {
  if (is_slow(file)) wait_for_server();
  return call_real<Result>(name, file, args...);
}

[[gnu::destructor]] void write_counts() {
  if (std::FILE* file = std::fopen(std::getenv("SLOW_COUNTS"), "w")) {
    std::fprintf(file, "%ld %ld %ld\n", requests, in_a_row, most_waiting);
    std::fclose(file);
  }
}

}  // namespace

extern "C" {

// The C library's headers may have declared these, so they have other names here.
int slow_statfs(const char* path, struct statfs* status) __asm__("statfs");
ssize_t slow_pread(int fd, void* into, size_t count, off_t offset) __asm__("pread");
int slow_rename(const char* from, const char* to) __asm__("rename");

int slow_statfs(const char* path, struct statfs* status) {
  const int result = request<int>("statfs", path, status);
  if (is_slow(path)) status->f_type = NFS_SUPER_MAGIC;
  return result;
}

ssize_t slow_pread(int fd, void* into, size_t count, off_t offset) {
  return request<ssize_t>("pread", fd, into, count, offset);
}

int slow_rename(const char* from, const char* to) { return request<int>("rename", from, to); }

int open(const char* path, int flags, mode_t mode) {
  const int fd = request<int>("open", path, flags, mode);
  if (fd >= 0) is_slow_descriptor.at(fd) = is_slow(path);
  return fd;
}

ssize_t pwritev(int fd, const void* parts, int count, off_t offset) {
  return request<ssize_t>("pwritev", fd, parts, count, offset);
}

int fallocate(int fd, int mode, off_t offset, off_t length) {
  return request<int>("fallocate", fd, mode, offset, length);
}

int fsync(int fd) { return request<int>("fsync", fd); }
int stat(const char* path, void* status) { return request<int>("stat", path, status); }
int lstat(const char* path, void* status) { return request<int>("lstat", path, status); }
void* opendir(const char* path) { return request<void*>("opendir", path); }
int mkdir(const char* path, mode_t mode) { return request<int>("mkdir", path, mode); }
int rmdir(const char* path) { return request<int>("rmdir", path); }
int unlink(const char* path) { return request<int>("unlink", path); }
}
