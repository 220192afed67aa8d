/// Writing the files of a local output at offsets, from several threads and team members.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "lib/base/runtime.hpp"
#include "lib/io/file.hpp"

namespace shardkit {

/// Numbered files that take writes at offsets, from several threads at once.
class Writable {
 public:
  virtual ~Writable() = default;

  /// Writes `parts` end to end. No byte is written twice.
  virtual void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) = 0;

  /// Whether a write to `file` would have to wait for another thread's. Only a hint.
  [[nodiscard]] virtual bool is_busy(uint32_t /*file*/) const { return false; }

  void write_bytes(uint32_t file, int64_t offset, std::string_view bytes) {
    write(file, offset, {&bytes, 1});
  }
};

/// The length of `parts`, taken end to end.
[[nodiscard]] int64_t total_size(std::span<const std::string_view> parts);
/// The bytes that lie in `range`, of `parts` taken end to end.
[[nodiscard]] std::vector<std::string_view> cut_out(std::span<const std::string_view> parts,
                                                    ByteRange range);

struct OutputFile {
  /// Relative to the output's folder; empty if the output is this one file.
  std::string name;
  /// The size that is reserved up front. The file may grow beyond it.
  int64_t size = 0;
};

/// The files of one output, under its staging name.
class OutputFiles final : public Writable {
 public:
  /// `root` is where the files go, and `shown_root` what messages call it. They will hold about
  /// `expected_bytes`.
  OutputFiles(const Posix& posix, std::string root, const std::string& shown_root,
              std::span<const OutputFile> files, int64_t expected_bytes);

  /// Makes the files, and those of their folders that are missing, above the root too. One member
  /// of a team does this.
  void create(const Runtime& runtime);

  void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) override;

  [[nodiscard]] bool is_busy(uint32_t file) const override {
    return takes_turns_ && targets_[file].writers > 0;
  }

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
    std::atomic<int64_t> written_bytes = 0;
    std::atomic<bool> needs_sync = false;
    std::atomic<int> writers = 0;
    std::mutex turn;
  };

  const Posix& posix_;
  std::string root_;
  bool forgets_pages_;
  std::deque<Target> targets_;
  std::vector<std::string> folders_;
  bool in_memory_ = false;
  /// Whether threads queue on Target::turn to write. Some file systems admit one write into a file
  /// at a time, and threads that wait inside the kernel slow down the one that is writing.
  bool takes_turns_ = false;
};

[[nodiscard]] inline bool is_folder_output(std::span<const OutputFile> files) {
  return files.empty() || !files[0].name.empty();
}

/// The sizes of `files`, added up.
[[nodiscard]] int64_t planned_bytes(std::span<const OutputFile> files);

/// Keeps the members of a team from writing within one page of a file. On NFS each host writes back
/// whole pages, so one host's stale copy of a page could undo another's bytes.
///
/// Only whole pages pass through at once. The ends of a write wait here until this member has all
/// of their page; what is left when the copy ends goes to the leader.
class SharedPageGuard final : public Writable {
 public:
  SharedPageGuard(Writable& files, int64_t page_bytes) : files_(files), page_bytes_(page_bytes) {}

  void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) override;

  /// Collective, once every member has synced its own writes. The leader writes what is left.
  void hand_over(Team& team);

 private:
  struct Page {
    std::map<int64_t, std::string> fragments;
    int64_t filled = 0;
  };

  void hold(uint32_t file, int64_t offset, std::string_view bytes);

  Writable& files_;
  int64_t page_bytes_;
  std::mutex mutex_;
  std::map<std::pair<uint32_t, int64_t>, Page> pages_;  ///< Keyed by file and offset.
};

}  // namespace shardkit
