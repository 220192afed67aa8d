#include "lib/io/output_files.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/store.hpp"

namespace shardkit {
namespace {

/// Starting write-back this often keeps the disk busy during the copy, not only after it.
constexpr int64_t kWriteBackBytes = 8 * kMiB;

int64_t file_system_of(const std::string& folder) {
  struct statfs status {};
  return statfs(folder.c_str(), &status) == 0 ? status.f_type : 0;
}

/// Whether fallocate() only declined to reserve space, so that writing can go on without it.
bool is_declined_reservation(int error) {
  return error == EOPNOTSUPP || error == ENOSYS || error == EINVAL || error == EINTR;
}

std::string beneath(const std::string& root, const std::string& name) {
  if (name.empty()) return root;
  return root.ends_with('/') ? root + name : root + "/" + name;
}

std::string without_final_slash(std::string path) {
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  return path;
}

/// A part of a page, on its way to the leader.
struct Fragment {
  uint32_t file = 0;
  int64_t offset = 0;
  std::string bytes;
};

auto wire_fields(Fragment& fragment) {
  return std::tie(fragment.file, fragment.offset, fragment.bytes);
}

}  // namespace

int64_t total_size(std::span<const std::string_view> parts) {
  int64_t length = 0;
  for (const std::string_view part : parts) length += std::ssize(part);
  return length;
}

std::vector<std::string_view> cut_out(std::span<const std::string_view> parts, ByteRange range) {
  std::vector<std::string_view> kept;
  int64_t offset = 0;
  for (const std::string_view part : parts) {
    const int64_t first = std::max(range.offset, offset);
    const int64_t last = std::min(range.offset + range.length, offset + std::ssize(part));
    if (first < last) kept.push_back(part.substr(first - offset, last - first));
    offset += std::ssize(part);
  }
  return kept;
}

OutputFiles::Target::Target(const Posix& posix, const OutputFile& planned, std::string real_path,
                            std::string shown)
    : path(std::move(real_path)),
      shown_as(std::move(shown)),
      size(planned.size),
      file(posix, path, O_WRONLY, shown_as) {}

OutputFiles::OutputFiles(const Posix& posix, std::string root, const std::string& shown_root,
                         std::span<const OutputFile> files, int64_t expected_bytes)
    : posix_(posix),
      root_(without_final_slash(std::move(root))),
      forgets_pages_(outgrows_page_cache(expected_bytes)) {
  const int64_t type = file_system_of(nearest_existing(parent_of(root_)));
  in_memory_ = type == TMPFS_MAGIC;
  takes_turns_ = in_memory_ || type == EXT4_SUPER_MAGIC || type == XFS_SUPER_MAGIC;
  for (const OutputFile& file : files) {
    targets_.emplace_back(posix, file, beneath(root_, file.name), beneath(shown_root, file.name));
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
  for (Target& target : targets_) {
    runtime.check_cancelled();
    File file(posix_, target.path, O_WRONLY | O_CREAT | O_EXCL, target.shown_as);
    // On tmpfs, reserving would allocate every page on this one thread.
    const bool reserves = target.size > 0 && !in_memory_;
    if (reserves && posix_.fallocate(file.fd(), target.size) != 0 &&
        !is_declined_reservation(errno)) {
      throw_errno("reserve space for", target.shown_as);
    }
    file.close();
    target.needs_sync = true;
  }
}

void OutputFiles::write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) {
  Target& target = targets_[file];
  const int64_t length = total_size(parts);
  const int64_t before = target.written_bytes.fetch_add(length);
  target.needs_sync = true;
  target.file.use([&](const File& open) {
    ++target.writers;
    {
      const auto turn =
          takes_turns_ ? std::unique_lock(target.turn) : std::unique_lock<std::mutex>();
      open.write(offset, parts);
    }
    --target.writers;
    if (!in_memory_ && before / kWriteBackBytes != (before + length) / kWriteBackBytes) {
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
  int64_t total = 0;
  for (const Target& target : targets_) {
    struct stat status {};
    if (::stat(target.path.c_str(), &status) != 0) throw_errno("look at", target.shown_as);
    total += status.st_size;
  }
  return total;
}

void OutputFiles::sync(const Runtime& runtime) {
  // Threads that wait for a disk cost nothing, and their syncs share journal commits.
  constexpr int kSyncThreads = 8;
  parallel_for(targets_.size(), runtime.threads == 1 ? 1 : kSyncThreads, [&](int, size_t index) {
    runtime.check_cancelled();
    Target& target = targets_[index];
    const bool needs_sync = target.needs_sync.exchange(false);
    if (needs_sync) target.file.use([](const File& open) { open.sync(); });
    target.file.close();
  });
  for (const std::string& folder : folders_) sync_folder(posix_, folder);
}

int64_t planned_bytes(std::span<const OutputFile> files) {
  int64_t total = 0;
  for (const OutputFile& file : files) total += file.size;
  return total;
}

void SharedPageGuard::write(uint32_t file, int64_t offset,
                            std::span<const std::string_view> parts) {
  const int64_t end = offset + total_size(parts);
  const int64_t whole_begin = std::min(round_up(offset, page_bytes_), end);
  const int64_t whole_end = std::max(end - end % page_bytes_, whole_begin);
  // [whole_begin, whole_end) are the pages that this write fills; what lies outside them is held.
  std::vector<std::string_view> whole;
  for (const std::string_view part : parts) {
    const int64_t first = std::clamp<int64_t>(whole_begin - offset, 0, std::ssize(part));
    const int64_t last = std::clamp<int64_t>(whole_end - offset, 0, std::ssize(part));
    hold(file, offset, part.substr(0, first));
    if (last > first) whole.push_back(part.substr(first, last - first));
    hold(file, offset + last, part.substr(last));
    offset += std::ssize(part);
  }
  if (!whole.empty()) files_.write(file, whole_begin, whole);
}

void SharedPageGuard::hold(uint32_t file, int64_t offset, std::string_view bytes) {
  if (bytes.empty()) return;
  const int64_t page_offset = offset - offset % page_bytes_;
  const std::pair where(file, page_offset);
  std::unique_lock lock(mutex_);
  Page& page = pages_[where];
  page.fragments.emplace(offset, bytes);
  page.filled += std::ssize(bytes);
  if (page.filled < page_bytes_) return;
  const auto full = pages_.extract(where);
  lock.unlock();
  std::vector<std::string_view> parts;
  for (const auto& [at, fragment] : full.mapped().fragments) parts.push_back(fragment);
  files_.write(file, page_offset, parts);
}

void SharedPageGuard::hand_over(Team& team) {
  std::vector<Fragment> mine;
  for (auto& [where, page] : pages_) {
    for (auto& [offset, bytes] : page.fragments) {
      mine.push_back({where.first, offset, std::move(bytes)});
    }
  }
  pages_.clear();
  gather(team, std::move(mine), [&](const std::vector<Fragment>& fragments) {
    for (const Fragment& fragment : fragments) {
      files_.write_bytes(fragment.file, fragment.offset, fragment.bytes);
    }
  });
}

}  // namespace shardkit
