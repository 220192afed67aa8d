/// Publishing a local output whole or not at all.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/base/posix.hpp"
#include "lib/io/permissions.hpp"
#include "lib/io/staging_paths.hpp"
#include "lib/io/work_folder.hpp"

namespace shardkit {

/// A hidden, private folder in which a target's output is built.
/// The target appears whole, by commit(), or not at all.
class Staging {
 public:
  /// Clears what a dead writer left, restores its backup, and throws if a writer is known to be
  /// alive. Nothing that this process has read is cleared or moved.
  Staging(const Posix& posix, StagingPaths paths);

  /// This writer's own folder, which also takes scratch files.
  [[nodiscard]] const std::string& folder() const { return work_.path(); }
  /// Where the output, a file or a folder, is to be made in a writer's folder.
  [[nodiscard]] static std::string output_in(const std::string& folder);
  /// What other writers left that was not cleared; see WorkFolder::leftovers().
  [[nodiscard]] const std::vector<std::string>& leftovers() const { return work_.leftovers(); }

  /// Tries on a few bytes what the copy and the commit will do, and throws if that fails.
  void rehearse(bool renames_folder) const;

  /// Publishes the output, which must have been synced. If this throws, the target is as it was.
  /// Without `replace`, the target must be absent or an empty folder. A target that exists keeps
  /// its mode and group. Where it is filled in place, the entries named `last` come last, in order.
  void commit(bool replace, std::span<const std::string> last = {});

 private:
  void restore_backup() const;
  void move(const std::string& from, const std::string& to) const;
  void publish_in_place(std::span<const std::string> last) const;
  void publish_new() const;
  void publish_over_empty(const Ownership& ownership) const;
  void publish_over_old() const;
  void publish_by_backup() const;
  void sync_or_undo(const std::function<void()>& undo) const;
  [[noreturn]] void throw_appeared() const;

  const Posix& posix_;
  StagingPaths paths_;
  WorkFolder work_;
  std::string output_;
};

using Append = std::function<void(std::string_view bytes)>;

/// Writes what `produce` appends to one file, whole or not at all, replacing any file there.
/// A pipe or a device is written in place. A new file gets `mode`, less the umask.
void write_whole_file(const Posix& posix, const std::string& path, mode_t mode,
                      const std::function<void(const Append&)>& produce);

/// Whether `path` is a pipe or a device, which is written in place.
[[nodiscard]] bool is_stream(const std::string& path);

/// The open descriptor that a path such as /dev/stdout stands for.
[[nodiscard]] std::optional<int> descriptor_named(const std::string& path);

}  // namespace shardkit
