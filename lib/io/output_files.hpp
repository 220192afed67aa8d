/// Writing the files of a local output at offsets, from several threads and team members.
#pragma once

#include <deque>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "lib/base/runtime.hpp"
#include "lib/io/file.hpp"
#include "lib/io/file_system.hpp"
#include "lib/io/whole_pages.hpp"

namespace shardkit {

struct OutputFile {
  /// Relative to the output's folder; empty if the output is this one file.
  std::string name;
  /// The size that is reserved up front. The file may grow beyond it.
  int64_t size = 0;
};

/// The files of one output, under its staging name.
class OutputFiles final : public Writable {
 public:
  /// `root` is where the files go, on `file_system`, and `shown_root` what messages call it. They
  /// will hold about `expected_bytes`.
  OutputFiles(const Runtime& runtime, FileSystem file_system, std::string root,
              const std::string& shown_root, std::span<const OutputFile> files,
              int64_t expected_bytes);

  /// Makes the files, and those of their folders that are missing, above the root too. One member
  /// of a team does this.
  void create(const Runtime& runtime);

  void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) override;

  [[nodiscard]] bool is_busy(uint32_t file) const override {
    return file_system_.writes_by_turns && targets_[file].writers > 0;
  }
  [[nodiscard]] RequestPolicy requests() const override { return requests_; }

  /// Makes what this process wrote or made durable, and closes the files.
  void sync(const Runtime& runtime);

  /// The sizes of the files as they are now, added up.
  [[nodiscard]] int64_t total_bytes() const;

 private:
  struct Target {
    Target(const Posix& posix, const OutputFile& planned, std::string real_path, std::string shown);

    std::string path;
    std::string shown_as;
    int64_t size;
    LazyFile file;
    LazyFile direct_file;
    std::atomic<int64_t> cached_bytes = 0;  ///< How much has gone through the page cache.
    std::atomic<bool> needs_sync = false;
    std::atomic<int> writers = 0;  ///< How many threads write through the cache, or wait to.
    /// Threads queue here where the file system admits one write at a time, since those that wait
    /// inside the kernel slow down the one that is writing.
    std::mutex turn;
  };

  /// The files without the wait for whole pages.
  struct AtOnce final : Writable {
    explicit AtOnce(OutputFiles& output) : files(output) {}
    void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) override {
      files.write_at_once(files.targets_[file], offset, parts);
    }
    [[nodiscard]] RequestPolicy requests() const override { return files.requests_; }

    OutputFiles& files;
  };

  void create_file(Target& target) const;
  void write_at_once(Target& target, int64_t offset, std::span<const std::string_view> parts) const;

  const Posix& posix_;
  FileSystem file_system_;
  RequestPolicy requests_;
  std::string root_;
  bool forgets_pages_;
  bool passes_by_cache_;
  std::deque<Target> targets_;
  std::vector<std::string> folders_;
  AtOnce at_once_{*this};
  WholePages whole_pages_;
};

[[nodiscard]] inline bool is_folder_output(std::span<const OutputFile> files) {
  return files.empty() || !files[0].name.empty();
}

/// The sizes of `files`, added up.
[[nodiscard]] int64_t planned_bytes(std::span<const OutputFile> files);

}  // namespace shardkit
