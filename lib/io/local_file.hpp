/// Reading one file of a file system, in the way that suits it.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "lib/io/file.hpp"
#include "lib/io/file_system.hpp"
#include "lib/io/index_cache.hpp"

namespace shardkit {

/// What the files of a store share. They may outlive the store.
struct LocalFileContext {
  LocalFileContext(const Posix& calls, int threads) : posix(calls), most_threads(threads) {}

  const Posix& posix;
  int most_threads;  ///< Resources::threads.
  /// The total size of the opened files.
  std::atomic<int64_t> opened_bytes = 0;
  std::shared_ptr<IndexCache> index_cache = std::make_shared<IndexCache>();
};

class LocalFile final : public Readable, public std::enable_shared_from_this<LocalFile> {
 public:
  /// `pinned_path` is what is opened, and `asked_path` what path() gives.
  LocalFile(std::shared_ptr<const LocalFileContext> context, std::string asked_path,
            const std::string& pinned_path, int64_t size, FileSystem file_system);

  [[nodiscard]] int64_t size() const override { return size_; }
  [[nodiscard]] std::string_view path() const override { return asked_path_; }
  [[nodiscard]] RequestPolicy requests() const override;
  [[nodiscard]] std::shared_ptr<const Readable> index_view() const override;
  [[nodiscard]] bool is_unfetched() const override;

  /// Up to `count` bytes from the start, whatever size the file has by now.
  [[nodiscard]] std::string head(int64_t count) const;

 private:
  void read_within(int64_t offset, std::span<char> into) const override;
  [[nodiscard]] bool passes_by_cache(int64_t request_bytes) const;

  std::shared_ptr<const LocalFileContext> context_;
  std::string asked_path_;
  int64_t size_;
  FileSystem file_system_;
  LazyFile file_;
  LazyFile direct_file_;
  mutable std::once_flag probed_;
  mutable std::atomic<bool> is_direct_ = false;
};

}  // namespace shardkit
