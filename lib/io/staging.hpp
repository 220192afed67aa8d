#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "lib/io/permissions.hpp"
#include "lib/io/run_folder.hpp"
#include "lib/io/site.hpp"

namespace shardkit {

/// A hidden, private folder in which a target's output is built.
/// The target appears whole, by commit(), or not at all.
class Staging {
 public:
  /// Clears what a dead run left, restores its backup, and throws if a run is known to be alive.
  /// Nothing that this process has read is cleared or moved.
  Staging(const Posix& posix, Site site);

  /// This run's own folder, which also takes scratch files.
  [[nodiscard]] const std::string& folder() const { return run_.path(); }
  /// Where the output, a file or a folder, is to be made in such a folder.
  [[nodiscard]] static std::string output_in(const std::string& folder);
  /// As RunFolder::leftovers().
  [[nodiscard]] const std::vector<std::string>& leftovers() const { return run_.leftovers(); }

  /// Tries on a few bytes what the copy and the commit will do, and throws if that fails.
  void rehearse(bool renames_folder) const;

  /// Publishes the output, which is synced. If this throws, the target is as it was.
  /// Without `replace`, the target must be absent or an empty folder. One that exists keeps its
  /// mode and group. Where it is filled in place, the entries named `last` come last, in order.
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
  Site site_;
  RunFolder run_;
  std::string output_;
};

}  // namespace shardkit
