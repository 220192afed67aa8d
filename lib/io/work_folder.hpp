#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lib/io/file.hpp"
#include "lib/io/staging_paths.hpp"

namespace shardkit {

/// One writer's private folder, in the hidden folder that all writers to a target share:
///
///     SHARED/lock                  refuses a second writer, as far as locks reach
///     SHARED/run.SCOPE.RANDOM/     this folder; SCOPE is how far its lock reaches
///     SHARED/run.SCOPE.RANDOM/lock held for as long as the writer lives
///     SHARED/commit/               exists while a writer changes the target
class WorkFolder {
 public:
  /// Makes `shared` and any folders above it, and clears what writers that are known to be dead
  /// left in it. Throws if a writer is known to be alive. `target` is for messages.
  WorkFolder(const Posix& posix, std::string shared, std::string target);
  WorkFolder(const WorkFolder&) = delete;
  WorkFolder& operator=(const WorkFolder&) = delete;
  /// Removes the folder, and those that were made for it if they are empty.
  ~WorkFolder() { release(); }

  [[nodiscard]] const std::string& path() const { return path_; }

  /// What other writers left that was not cleared, since they may be alive or it cannot be removed.
  [[nodiscard]] const std::vector<std::string>& leftovers() const { return leftovers_; }

  /// Runs `change` while no other writer, on any host, changes the target. Throws if one is doing
  /// so.
  void exclusively(const std::function<void()>& change) const;

 private:
  /// False if a folder or the lock file was removed meanwhile, so that another try may succeed.
  bool lock_shared();
  void make_own_folder();
  void clear_dead_writers();
  /// Whether the writer that had this entry of the shared folder is known to be dead.
  [[nodiscard]] bool is_dead(const std::string& name) const;
  [[noreturn]] void throw_commit_under_way() const;
  void release() noexcept;

  const Posix& posix_;
  std::string shared_;
  std::string target_;
  std::string path_;
  std::string scope_;
  bool has_locks_ = false;
  std::vector<std::string> made_folders_;  ///< Outermost first.
  std::vector<std::string> leftovers_;
  std::unique_ptr<File> shared_lock_;
  std::unique_ptr<File> own_lock_;
};

}  // namespace shardkit
