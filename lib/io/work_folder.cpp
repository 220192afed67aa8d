#include "lib/io/work_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <random>

#include "lib/base/text.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/store.hpp"

namespace shardkit {
namespace {

namespace fs = std::filesystem;

constexpr int kLockFileFlags = O_RDWR | O_CREAT | O_NOFOLLOW;

/// Whether the open file is still the one that has its name.
bool is_still_named(const File& file) {
  struct stat held {};
  struct stat named {};
  return fstat(file.fd(), &held) == 0 && ::stat(file.name().c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

}  // namespace

WorkFolder::WorkFolder(const Posix& posix, std::string shared, std::string target)
    : posix_(posix), shared_(std::move(shared)), target_(std::move(target)) {
  try {
    // A writer that is ending removes the folder and the lock file under us; that is worth a retry.
    constexpr int kAttempts = 5;
    for (int attempt = 1; !lock_shared(); ++attempt) {
      if (attempt == kAttempts) throw_cannot_run("another run is writing {}", printable(target_));
    }
    make_own_folder();
    clear_dead_writers();
  } catch (...) {
    release();
    throw;
  }
}

bool WorkFolder::lock_shared() {
  for (const std::string& folder : missing_folders(shared_)) {
    if (posix_.mkdir(folder.c_str(), kAnyFolderMode) == 0) {
      made_folders_.push_back(folder);
      if (folder != shared_) sync_folder(posix_, parent_of(folder));
    } else if (errno == ENOENT) {
      return false;
    } else if (errno != EEXIST) {
      throw_errno("write in", parent_of(folder));
    }
  }
  // Clearing would follow a link, and remove files that are not ours.
  if (std::ranges::count(made_folders_, shared_) == 0 && fs::is_symlink(shared_)) {
    throw_cannot_run("{} is a link, not a staging folder; remove it", printable(shared_));
  }
  const std::string lock_path = shared_ + "/lock";
  if (holds_input(lock_path)) {
    throw_cannot_run("{} is needed to write {}; move it first", printable(lock_path),
                     printable(target_));
  }
  std::unique_ptr<File> lock;
  try {
    lock = std::make_unique<File>(posix_, lock_path, kLockFileFlags);
  } catch (const Error&) {
    if (!path_exists(shared_)) return false;
    throw;
  }
  has_locks_ = posix_.flock(lock->fd(), LOCK_EX | LOCK_NB) == 0;
  if (!has_locks_ && errno == EWOULDBLOCK) {
    throw_cannot_run("another run is writing {}", printable(target_));
  }
  if (has_locks_ && !is_still_named(*lock)) return false;
  shared_lock_ = std::move(lock);
  return true;
}

void WorkFolder::make_own_folder() {
  scope_ = has_locks_ ? lock_scope_of(posix_, shared_) : "unlocked";
  std::random_device random;
  const std::string path =
      fmt::format("{}/run.{}.{:08x}{:08x}", shared_, scope_, random(), random());
  // Nobody else can reach the output while it is built, whatever the modes of its files.
  if (posix_.mkdir(path.c_str(), S_IRWXU) != 0) throw_errno("write in", shared_);
  path_ = path;
  // The shared lock cannot tell that this writer lives: a writer on another host may remove its
  // file.
  own_lock_ = std::make_unique<File>(posix_, path_ + "/lock", kLockFileFlags);
  if (has_locks_ && posix_.flock(own_lock_->fd(), LOCK_EX | LOCK_NB) != 0) {
    throw_errno("lock", own_lock_->name());
  }
}

bool WorkFolder::is_dead(const std::string& name) const {
  if (!has_locks_) return false;
  const std::string folder = shared_ + "/" + name;
  if (!name.starts_with(fmt::format("run.{}.", scope_)) || fs::is_symlink(folder)) {
    return false;
  }
  std::unique_ptr<File> lock;
  try {
    lock = std::make_unique<File>(posix_, folder + "/lock", kLockFileFlags);
  } catch (const Error&) {
    // Another user's folder cannot be looked into.
    return false;
  }
  if (posix_.flock(lock->fd(), LOCK_EX | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) throw_cannot_run("another run is writing {}", printable(target_));
  return false;
}

void WorkFolder::clear_dead_writers() {
  const std::vector<std::string> names = list_names(shared_);
  bool others_may_live = false;
  for (const std::string& name : names) {
    const std::string path = shared_ + "/" + name;
    if (!name.starts_with("run.") || path == path_) continue;
    if (!is_dead(name)) {
      others_may_live = true;
      leftovers_.push_back(path);
    } else if (holds_input(path) || !remove_tree(path)) {
      leftovers_.push_back(path);
    }
  }
  if (std::find(names.begin(), names.end(), "commit") == names.end()) return;
  if (others_may_live || ::rmdir((shared_ + "/commit").c_str()) != 0) throw_commit_under_way();
}

void WorkFolder::throw_commit_under_way() const {
  throw_cannot_run("another run is writing {}; if none is, on any host, remove {}",
                   printable(target_), printable(shared_));
}

void WorkFolder::exclusively(const std::function<void()>& change) const {
  if (!is_still_named(*own_lock_)) {
    throw_cannot_run("{} was removed while the output was built in it", printable(path_));
  }
  // Only one of several hosts can make a folder, even where their locks do not meet.
  const std::string claim = shared_ + "/commit";
  if (posix_.mkdir(claim.c_str(), kAnyFolderMode) != 0) {
    if (errno == EEXIST) throw_commit_under_way();
    throw_errno("write in", shared_);
  }
  try {
    change();
  } catch (...) {
    ::rmdir(claim.c_str());
    throw;
  }
  ::rmdir(claim.c_str());
}

void WorkFolder::release() noexcept {
  // Each lock is closed before its folder is removed, since NFS keeps a deleted file while it is
  // open. What cannot be removed now stays hidden, and the next writer to this target tries again.
  own_lock_.reset();
  if (!path_.empty()) {
    // After a commit the lock is all that is left, so the folder then needs no listing.
    ::unlink((path_ + "/lock").c_str());
    static_cast<void>(remove_tree(path_));
  }
  if (shared_lock_) {
    ::unlink(shared_lock_->name().c_str());
    shared_lock_.reset();
    ::rmdir(shared_.c_str());
  }
  for (size_t i = made_folders_.size(); i > 0; --i) ::rmdir(made_folders_[i - 1].c_str());
}

}  // namespace shardkit
