#include "lib/io/staging.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "lib/io/paths.hpp"
#include "lib/io/store.hpp"
#include "lib/support/crc.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

namespace fs = std::filesystem;

std::string hidden_sibling(const std::string& target, std::string_view role) {
  // The result must still fit the 255 bytes of a file name.
  constexpr size_t kLongestName = 200;
  std::string name = name_of(target);
  if (name.size() > kLongestName) {
    name = fmt::format("{}{:x}", name.substr(0, kLongestName), crc_of(name));
  }
  return fmt::format("{}/.{}.shardkit-{}", parent_of(target), name, role);
}

bool is_unsupported(int error) { return error == EINVAL || error == ENOSYS || error == EOPNOTSUPP; }

}  // namespace

std::string Staging::folder_for(const std::string& target) {
  return hidden_sibling(target, "staging");
}

std::string Staging::output_for(const std::string& target) {
  return folder_for(target) + "/output";
}

std::string Staging::backup_for(const std::string& target) {
  return hidden_sibling(target, "backup");
}

Staging::Staging(const Posix& posix, std::string target)
    : posix_(posix),
      target_(std::move(target)),
      folder_(folder_for(target_)),
      output_(output_for(target_)) {
  lock();
  try {
    clear();
    restore_backup();
  } catch (...) {
    release();
    throw;
  }
}

Staging::~Staging() {
  try {
    clear();
  } catch (const std::exception&) {
    // What cannot be removed now stays hidden, and the next run to this target clears it.
  }
  release();
}

void Staging::lock() {
  // A run that is ending removes the folder and the lock file under us; that is worth a retry.
  constexpr int kAttempts = 5;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    if (lock_once()) return;
  }
  throw_cannot_run("another run is writing {}", printable(target_));
}

bool Staging::lock_once() {
  const bool made_here = posix_.mkdir(folder_.c_str()) == 0;
  if (!made_here && errno != EEXIST) throw_errno("write in", parent_of(target_));
  // Clearing would follow a link, and remove files that are not ours.
  if (fs::is_symlink(folder_)) {
    throw_cannot_run("{} is a link, not a staging folder; remove it", printable(folder_));
  }
  const std::string path = folder_ + "/lock";
  try {
    lock_ = std::make_unique<File>(posix_, path, O_RDWR | O_CREAT | O_NOFOLLOW);
  } catch (const Error&) {
    if (!path_exists(folder_)) return false;
    if (made_here) ::rmdir(folder_.c_str());
    throw;
  }
  if (posix_.flock(lock_->fd(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) throw_cannot_run("another run is writing {}", printable(target_));
    // Without locks, having made the folder is the only proof that no other run uses it.
    if (made_here) return true;
    throw_cannot_run(
        "{} exists, and this file system has no locks to tell whether its run is alive; remove it "
        "if no other run is writing {}",
        printable(folder_), printable(target_));
  }
  // The lock counts only if the file that we locked is still the one with that name.
  struct stat held {};
  struct stat named {};
  return fstat(lock_->fd(), &held) == 0 && ::stat(path.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

void Staging::clear() const {
  std::error_code error;
  for (const fs::directory_entry& item : fs::directory_iterator(folder_, error)) {
    // NFS keeps a deleted file as .nfsXXXX for as long as it is open.
    const std::string name = item.path().filename();
    if (name != "lock" && !name.starts_with(".nfs")) fs::remove_all(item.path(), error);
    if (error) break;
  }
  if (error) throw_cannot_run("cannot clear {}: {}", printable(folder_), error.message());
}

void Staging::release() const {
  ::unlink((folder_ + "/lock").c_str());
  // Closed first, or NFS would keep the deleted lock file and with it the folder.
  if (lock_->fd() >= 0) {
    try {
      lock_->close();
    } catch (const Error&) {
      // Nothing was written to it.
    }
  }
  ::rmdir(folder_.c_str());
}

void Staging::restore_backup() const {
  const std::string backup = backup_for(target_);
  if (!path_exists(backup) || path_exists(target_)) return;
  move(backup, target_);
  sync_folder(posix_, parent_of(target_));
}

void Staging::move(const std::string& from, const std::string& to) const {
  if (posix_.rename(from.c_str(), to.c_str(), 0) != 0) {
    throw_errno(fmt::format("rename {} to", printable(from)), to);
  }
}

void Staging::sync_or_undo(const std::function<void()>& undo) const {
  try {
    sync_folder(posix_, parent_of(target_));
  } catch (const Error&) {
    undo();
    throw;
  }
}

void Staging::commit(bool replace) {
  if (!replace || !path_exists(target_)) {
    publish_new();
    return;
  }
  const auto exchange = [&] {
    return posix_.rename(output_.c_str(), target_.c_str(), RENAME_EXCHANGE);
  };
  if (exchange() == 0) {
    // A second exchange undoes the first.
    sync_or_undo(exchange);
    return;
  }
  if (!is_unsupported(errno)) throw_errno("replace", target_);
  publish_by_backup();
}

void Staging::publish_new() const {
  // A plain rename puts a folder only over an empty one, but would replace any file.
  if (fs::is_directory(output_)) {
    move(output_, target_);
  } else if (posix_.rename(output_.c_str(), target_.c_str(), RENAME_NOREPLACE) != 0) {
    if (!is_unsupported(errno)) throw_errno("create", target_);
    if (path_exists(target_)) {
      throw_cannot_run("{} appeared while it was being written", printable(target_));
    }
    move(output_, target_);
  }
  sync_or_undo([&] { move(target_, output_); });
}

void Staging::publish_by_backup() const {
  const std::string backup = backup_for(target_);
  if (path_exists(backup)) {
    throw_cannot_run("{} holds an earlier output; move or remove it first", printable(backup));
  }
  move(target_, backup);
  try {
    publish_new();
  } catch (const Error&) {
    restore_backup();
    throw;
  }
  // Move the backup into the staging folder, to be deleted with it. Deleted in place, it could be
  // left half gone, and a later run would take it for a whole one.
  posix_.rename(backup.c_str(), (folder_ + "/replaced").c_str(), 0);
}

}  // namespace shardkit
