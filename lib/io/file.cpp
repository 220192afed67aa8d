#include "lib/io/file.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <random>
#include <utility>

#include "lib/base/limits.hpp"
#include "lib/base/runtime.hpp"
#include "lib/base/text.hpp"
#include "lib/io/staging_paths.hpp"

namespace shardkit {
namespace {

std::atomic<int64_t> kept_descriptors = 0;

/// Half of the process's descriptors may stay open; the rest serve threads, sockets and the caller.
bool reserve_descriptor() {
  static const int64_t most = [] {
    constexpr rlim_t kLargestLimit = 1 << 20;
    constexpr int64_t kMargin = 16;
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    return static_cast<int64_t>(std::min(limit.rlim_cur, kLargestLimit)) / 2 - kMargin;
  }();
  const int64_t kept_before = kept_descriptors.fetch_add(1);
  if (kept_before < most) return true;
  --kept_descriptors;
  return false;
}

/// Call this after a signal has interrupted a call on `path`. It throws for a pipe or a device,
/// where trying again could wait for ever.
void stop_if_pipe(const std::string& path) {
  std::error_code error;
  if (std::filesystem::is_other(path, error)) throw_io("interrupted");
}

}  // namespace

File::File(const Posix& posix, const std::string& path, int flags, const std::string& shown_as,
           mode_t mode)
    : posix_(posix), name_(shown_as.empty() ? path : shown_as) {
  while (true) {
    fd_ = posix.open(path.c_str(), flags, mode);
    if (fd_ < 0 && errno == EINVAL && (flags & O_DIRECT) != 0) {
      flags &= ~O_DIRECT;
      continue;
    }
    if (fd_ >= 0 || errno != EINTR) break;
    stop_if_pipe(path);
  }
  if (fd_ < 0) throw_errno((flags & O_CREAT) != 0 ? "create" : "open", name_);
}

File::~File() {
  if (fd_ >= 0) ::close(fd_);
}

int64_t File::size() const {
  struct stat status {};
  if (fstat(fd_, &status) != 0) throw_errno("look at", name_);
  return status.st_size;
}

void File::read(int64_t offset, std::span<char> into, std::optional<int64_t> least_bytes) const {
  const int64_t end = offset + least_bytes.value_or(std::ssize(into));
  while (offset < end) {
    const ssize_t count = posix_.pread(fd_, into.data(), into.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_errno("read", name_);
    if (count == 0) {
      throw_io<ChangedError>("{} shrank while it was read: it has no byte {}", printable(name_),
                             offset);
    }
    into = into.subspan(count);
    offset += count;
  }
}

void File::write(int64_t offset, std::span<const std::string_view> parts) const {
  std::array<iovec, IOV_MAX> vectors;
  size_t done_in_first = 0;
  while (true) {
    while (!parts.empty() && done_in_first >= parts[0].size()) {
      done_in_first -= parts[0].size();
      parts = parts.subspan(1);
    }
    if (parts.empty()) return;
    const size_t count = std::min(parts.size(), vectors.size());
    for (size_t i = 0; i < count; ++i) {
      const std::string_view part = parts[i].substr(i == 0 ? done_in_first : 0);
      vectors[i] = {const_cast<char*>(part.data()), part.size()};
    }
    const ssize_t written = posix_.pwritev(fd_, vectors.data(), static_cast<int>(count), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written == 0) errno = ENOSPC;
    if (written <= 0) throw_errno("write", name_);
    done_in_first += written;
    offset += written;
  }
}

void File::sync() const {
  if (posix_.fsync(fd_) != 0) throw_errno("sync", name_);
}

void File::close() {
  // The descriptor is gone even if close() fails, so the destructor must not close it again.
  const int fd = std::exchange(fd_, -1);
  if (posix_.close(fd) != 0 && errno != EINTR) throw_errno("close", name_);
}

void LazyFile::use(const std::function<void(const File&)>& work) const {
  if (kept_.load() == nullptr) {
    // Threads that come together wait for one opening, which is a request to a slow store.
    const std::lock_guard lock(opening_);
    if (kept_.load() == nullptr && reserve_descriptor()) {
      try {
        kept_ = std::make_unique<File>(posix_, path_, flags_, shown_as_).release();
      } catch (...) {
        --kept_descriptors;
        throw;
      }
    }
  }
  if (const File* kept = kept_.load()) return work(*kept);
  File file(posix_, path_, flags_, shown_as_);
  work(file);
  file.close();
}

std::unique_ptr<File> LazyFile::release() {
  std::unique_ptr<File> file(kept_.exchange(nullptr));
  if (file) --kept_descriptors;
  return file;
}

void LazyFile::close() {
  if (const std::unique_ptr<File> file = release()) file->close();
}

void ScratchFile::resize(int64_t size) {
  if (!file_ && size > 0) {
    const char* from_environment = std::getenv("TMPDIR");
    if (folder_.empty() && from_environment != nullptr) folder_ = from_environment;
    if (folder_.empty()) folder_ = "/tmp";
    std::random_device random;
    const std::string path =
        fmt::format("{}/.shardkit-scratch-{:x}{:x}", folder_, random(), random());
    file_ = std::make_unique<File>(posix_, path, O_RDWR | O_CREAT | O_EXCL,
                                   "a scratch file in " + folder_, S_IRUSR | S_IWUSR);
    ::unlink(path.c_str());
  }
  size_ = size;
}

void ScratchFile::write(int64_t offset, std::span<const std::string_view> parts) const {
  if (file_) file_->write(offset, parts);
}

void ScratchFile::read_within(int64_t offset, std::span<char> into) const {
  file_->read(offset, into);
}

void sync_folder(const Posix& posix, const std::string& folder) {
  const File file(posix, folder, O_RDONLY | O_DIRECTORY);
  // EINVAL: this file system has no way to sync a folder.
  if (posix.fsync(file.fd()) != 0 && errno != EINVAL) throw_errno("sync", folder);
}

std::string read_text_file(const std::string& path) {
  const File file(system_posix(), path, O_RDONLY);
  note_input(path);
  std::string text;
  std::array<char, 16 * kKiB> block;
  while (true) {
    const ssize_t count = ::read(file.fd(), block.data(), block.size());
    if (count == 0) break;
    if (count < 0 && errno == EINTR) {
      stop_if_pipe(path);
      continue;
    }
    if (count < 0) throw_errno("read", path);
    text.append(block.data(), count);
    if (std::ssize(text) > limits::kJsonBytes) {
      throw_cannot_run("{} is past the limit of {}", printable(path),
                       format_bytes(limits::kJsonBytes));
    }
  }
  return text;
}

bool outgrows_page_cache(int64_t bytes) {
  static const int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const int64_t memory_bytes =
      std::min(installed, cgroup_limits().memory_bytes.value_or(installed));
  // Each byte is cached twice, as read and as written, so a quarter of the memory fills half of it.
  return bytes > memory_bytes / 4;
}

void forget_read_pages(const File& file, ByteRange range) {
  constexpr int64_t kShortestBytes = 128 * kKiB;
  // The kernel drops only pages that lie wholly in the range, and one may be this large.
  constexpr int64_t kLargestPage = 2 * kMiB;
  if (range.length < kShortestBytes) return;
  const int64_t begin = range.offset - range.offset % kLargestPage;
  posix_fadvise(file.fd(), begin, range.offset + range.length - begin, POSIX_FADV_DONTNEED);
}

void forget_written_pages(const File& file) { posix_fadvise(file.fd(), 0, 0, POSIX_FADV_DONTNEED); }

void start_write_back(const File& file) { sync_file_range(file.fd(), 0, 0, SYNC_FILE_RANGE_WRITE); }

}  // namespace shardkit
