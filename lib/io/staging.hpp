#pragma once

#include <memory>
#include <string>

#include "lib/io/file.hpp"

namespace shardkit {

/// A hidden, locked folder beside a target, in which its output is built.
/// The target appears whole, by commit(), or not at all.
class Staging {
 public:
  /// `target` has passed resolve_target(). Clears what a dead run left, restores its backup, and
  /// throws if a live run holds the lock.
  Staging(const Posix& posix, std::string target);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  /// The hidden folder, which also takes scratch files.
  [[nodiscard]] static std::string folder_for(const std::string& target);
  /// Where the output, a file or a folder, is to be made.
  [[nodiscard]] static std::string output_for(const std::string& target);
  /// Where an earlier output waits while it is replaced without an atomic exchange.
  [[nodiscard]] static std::string backup_for(const std::string& target);

  /// Publishes the output, which is synced. If this throws, the target is as it was.
  /// Without `replace`, the target must be absent or an empty folder.
  void commit(bool replace);

 private:
  void lock();
  /// False if the folder or the lock file was removed meanwhile, so that another try may succeed.
  bool lock_once();
  void clear() const;
  void release() const;
  void restore_backup() const;
  void move(const std::string& from, const std::string& to) const;
  void publish_new() const;
  void publish_by_backup() const;
  void sync_or_undo(const std::function<void()>& undo) const;

  const Posix& posix_;
  std::string target_;
  std::string folder_;
  std::string output_;
  std::unique_ptr<File> lock_;
};

}  // namespace shardkit
