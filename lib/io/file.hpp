/// Local files. Every failure throws an Error that names the path and the cause. A wait on a pipe
/// could last for ever, so a signal whose handler does not restart system calls ends it.
///
/// Reads use pread, since mmap is slow on network file systems and turns an I/O error into SIGBUS.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "lib/base/posix.hpp"
#include "lib/io/readable.hpp"

namespace shardkit {

class File {
 public:
  /// `shown_as` is the name in messages, where the real path is a temporary one. O_DIRECT is
  /// dropped from `flags` where the file system refuses it.
  File(const Posix& posix, const std::string& path, int flags, const std::string& shown_as = {},
       mode_t mode = kAnyFileMode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] int fd() const { return fd_; }
  [[nodiscard]] const std::string& name() const { return name_; }

  [[nodiscard]] int64_t size() const;

  /// Fills `into`. Given `least_bytes`, the file may end once so many are filled.
  void read(int64_t offset, std::span<char> into, std::optional<int64_t> least_bytes = {}) const;
  /// Writes `parts` end to end.
  void write(int64_t offset, std::span<const std::string_view> parts) const;
  void sync() const;
  /// Closes the file and reports a failure, which the destructor cannot. On NFS, a failed write may
  /// show only now.
  void close();

 private:
  const Posix& posix_;
  std::string name_;
  int fd_;
};

/// A file that is opened when it is first used. It stays open while the process has descriptors to
/// spare and is otherwise opened for each use, so that any number of files fit any `ulimit -n`.
class LazyFile {
 public:
  LazyFile(const Posix& posix, std::string path, int flags, std::string shown_as = {})
      : posix_(posix), path_(std::move(path)), shown_as_(std::move(shown_as)), flags_(flags) {}
  LazyFile(const LazyFile&) = delete;
  LazyFile& operator=(const LazyFile&) = delete;
  ~LazyFile() { release(); }

  /// Calls `work` with the open file. May be called from several threads at once.
  void use(const std::function<void(const File&)>& work) const;

  /// Closes the file. No use() may be running.
  void close();

 private:
  std::unique_ptr<File> release();

  const Posix& posix_;
  std::string path_;
  std::string shown_as_;
  int flags_;
  mutable std::mutex opening_;
  mutable std::atomic<File*> kept_ = nullptr;
};

/// A nameless temporary file, made when it is first written.
class ScratchFile final : public Readable {
 public:
  /// An empty `folder` means the system's temporary folder.
  ScratchFile(const Posix& posix, std::string folder) : posix_(posix), folder_(std::move(folder)) {}

  /// Sets size(), and makes the file if need be. No other call may run meanwhile.
  void resize(int64_t size);
  /// The range must lie within size(). Several threads may write at once.
  void write(int64_t offset, std::span<const std::string_view> parts) const;

  [[nodiscard]] int64_t size() const override { return size_; }

 private:
  void read_within(int64_t offset, std::span<char> into) const override;

  const Posix& posix_;
  std::string folder_;
  std::unique_ptr<File> file_;
  int64_t size_ = 0;
};

/// Makes the names in `folder` durable.
void sync_folder(const Posix& posix, const std::string& folder);

/// The whole of a file that the user named. It may be a pipe.
[[nodiscard]] std::string read_text_file(const std::string& path);

// Hints to the kernel's page cache; none can fail in a way that matters.
//
// A job that cannot fit the cache gives its pages back as it goes. The same few are then used
// again, which is quicker than having the kernel evict other programs' pages to find more.

/// Whether this many bytes, once read and written, would fill half of the memory that this process
/// may use.
[[nodiscard]] bool outgrows_page_cache(int64_t bytes);

/// Drops the pages of a range that was just read, unless it is so short that it may be a header.
void forget_read_pages(const File& file, ByteRange range);

/// Drops the pages that have reached the disk, and starts the write-back of the others.
void forget_written_pages(const File& file);

void start_write_back(const File& file);

}  // namespace shardkit
