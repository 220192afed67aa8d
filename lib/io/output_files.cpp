#include "lib/io/output_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include "lib/base/limits.hpp"
#include "lib/io/direct_io.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/store.hpp"

namespace shardkit {
namespace {

/// Starting write-back this often keeps the disk busy during the copy, not only after it.
constexpr int64_t kWriteBackBytes = 8 * kMiB;
/// Few pages wait for their rest, unless a file is filled far out of its order.
constexpr size_t kMostWaitingPages = 2048;

/// Whether fallocate() only declined to reserve space, so that writing can go on without it.
bool is_declined_reservation(int error) {
  return error == EOPNOTSUPP || error == ENOSYS || error == EINVAL || error == EINTR;
}

/// Each thread that writes would hold one more buffer, which must be a small part of its memory.
bool has_memory_for_direct_writes(const Runtime& runtime) {
  return runtime.memory_bytes >= 4 * kDirectBufferBytes * thread_count(runtime);
}

std::string beneath(const std::string& root, const std::string& name) {
  if (name.empty()) return root;
  return root.ends_with('/') ? root + name : root + "/" + name;
}

std::string without_final_slash(std::string path) {
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  return path;
}

}  // namespace

OutputFiles::Target::Target(const Posix& posix, const OutputFile& planned, std::string real_path,
                            std::string shown)
    : path(std::move(real_path)),
      shown_as(std::move(shown)),
      size(planned.size),
      file(posix, path, O_WRONLY, shown_as),
      direct_file(posix, path, O_WRONLY | O_DIRECT, shown_as) {}

OutputFiles::OutputFiles(const Runtime& runtime, FileSystem file_system, std::string root,
                         const std::string& shown_root, std::span<const OutputFile> files,
                         int64_t expected_bytes)
    : posix_(*runtime.posix),
      file_system_(file_system),
      requests_(request_policy(file_system.latency, runtime.threads)),
      root_(without_final_slash(std::move(root))),
      forgets_pages_(outgrows_page_cache(expected_bytes)),
      passes_by_cache_(file_system.writes_direct && expected_bytes >= kLeastDirectTotalBytes &&
                       has_memory_for_direct_writes(runtime)),
      whole_pages_(at_once_, page_bytes(), kMostWaitingPages) {
  for (const OutputFile& file : files) {
    targets_.emplace_back(posix_, file, beneath(root_, file.name), beneath(shown_root, file.name));
  }
}

void OutputFiles::create(const Runtime& runtime) {
  const std::vector<std::string> above = missing_folders(parent_of(root_));
  std::set<std::string> folders(above.begin(), above.end());
  for (const Target& target : targets_) {
    for (std::string path = target.path; path != root_;) {
      path = parent_of(path);
      folders.insert(path);
    }
  }
  for (const std::string& folder : folders) {
    if (posix_.mkdir(folder.c_str(), kAnyFolderMode) != 0 && errno != EEXIST) {
      throw_errno("create", folder);
    }
  }
  // The outermost new name is in a folder that was there before, which must be synced too.
  folders.insert(parent_of(above.empty() ? root_ : above.front()));
  folders_.assign(folders.begin(), folders.end());
  requests_.for_each(targets_.size(), [&](size_t index) {
    runtime.check_cancelled();
    create_file(targets_[index]);
  });
}

void OutputFiles::create_file(Target& target) const {
  File file(posix_, target.path, O_WRONLY | O_CREAT | O_EXCL, target.shown_as);
  // On tmpfs, reserving would allocate every page on this one thread.
  const bool reserves = target.size > 0 && file_system_.latency != Latency::memory;
  if (reserves && posix_.fallocate(file.fd(), target.size) != 0 &&
      !is_declined_reservation(errno)) {
    throw_errno("reserve space for", target.shown_as);
  }
  file.close();
  target.needs_sync = true;
}

void OutputFiles::write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) {
  if (passes_by_cache_ || requests_.is_slow()) return whole_pages_.write(file, offset, parts);
  write_at_once(targets_[file], offset, parts);
}

void OutputFiles::write_at_once(Target& target, int64_t offset,
                                std::span<const std::string_view> parts) const {
  const int64_t length = total_size(parts);
  target.needs_sync = true;
  const bool is_whole_pages = offset % page_bytes() == 0 && length % page_bytes() == 0;
  if (passes_by_cache_ && is_whole_pages && length >= kLeastDirectBytes) {
    target.direct_file.use([&](const File& open) { write_direct(open, offset, parts); });
    return;
  }
  const int64_t before = target.cached_bytes.fetch_add(length);
  target.file.use([&](const File& open) {
    ++target.writers;
    {
      const auto turn = file_system_.writes_by_turns ? std::unique_lock(target.turn)
                                                     : std::unique_lock<std::mutex>();
      open.write(offset, parts);
    }
    --target.writers;
    const bool is_due = before / kWriteBackBytes != (before + length) / kWriteBackBytes;
    if (is_due && file_system_.latency != Latency::memory) {
      // A failure of the write-back itself is reported by sync().
      if (forgets_pages_) {
        forget_written_pages(open);
      } else {
        start_write_back(open);
      }
    }
  });
}

int64_t OutputFiles::total_bytes() const {
  std::atomic<int64_t> total = 0;
  requests_.for_each(targets_.size(), [&](size_t index) {
    const Target& target = targets_[index];
    struct stat status {};
    if (::stat(target.path.c_str(), &status) != 0) throw_errno("look at", target.shown_as);
    total += status.st_size;
  });
  return total;
}

void OutputFiles::sync(const Runtime& runtime) {
  whole_pages_.hand_over(solo_team());
  // Threads that wait for a disk cost nothing, and their syncs share journal commits.
  constexpr int kDiskSyncs = 8;
  const int at_once =
      std::max(requests_.in_flight,
               runtime.threads > 0 ? std::min(runtime.threads, kDiskSyncs) : kDiskSyncs);
  parallel_for(targets_.size(), at_once, [&](int, size_t index) {
    runtime.check_cancelled();
    Target& target = targets_[index];
    const bool needs_sync = target.needs_sync.exchange(false);
    if (needs_sync) target.file.use([](const File& open) { open.sync(); });
    target.direct_file.close();
    target.file.close();
  });
  requests_.for_each(folders_.size(), [&](size_t index) { sync_folder(posix_, folders_[index]); });
}

int64_t planned_bytes(std::span<const OutputFile> files) {
  int64_t total = 0;
  for (const OutputFile& file : files) total += file.size;
  return total;
}

}  // namespace shardkit
