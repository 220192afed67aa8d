#pragma once

#include <optional>
#include <span>
#include <string>

#include "lib/findings/findings.hpp"
#include "lib/io/output_files.hpp"
#include "lib/io/permissions.hpp"
#include "lib/io/staging.hpp"
#include "lib/model/checkpoint.hpp"

namespace shardkit {

/// One job's target: whether it may be written, where it is built, and its commit. The calls come
/// in the order in which they stand here; a dry run leaves out stage() and commit().
class Output {
 public:
  /// `shown` is the path as the user typed it.
  Output(std::string shown, bool force, Runtime runtime);

  [[nodiscard]] const std::string& shown() const { return shown_; }

  /// For each checkpoint that the job reads. Throws Error if the target overlaps it. The output
  /// will be no more readable than it is.
  void add_source(const Checkpoint& source);
  /// The same for a folder that holds the sources. No part of the output is more readable than it.
  void add_source_folder(const std::string& path);
  /// As that, for a folder in which the target may lie too.
  void add_enclosing_folder(const std::string& path);

  /// Collective. Makes the place where the output is built.
  void stage(Findings& warnings);

  /// The job's runtime, with its scratch space beside the target once that is staged.
  [[nodiscard]] const Runtime& runtime() const { return runtime_; }

  /// For each file `name` of the output that is a copy of `path`, beneath the source's `folder`.
  void add_copy(const std::string& name, const std::string& path, const std::string& folder);

  /// Throws Error, on the leader, if the target may not be replaced by these files, or its file
  /// system could not publish them.
  void require_room_for(std::span<const OutputFile> files) const;

  /// Where the output, a file or a folder, is to be made, once it is staged.
  [[nodiscard]] std::string root() const;

  /// On the leader, once all of `files` are synced. If this throws, the target is as it was.
  void commit(std::span<const OutputFile> files);

 private:
  void warn_of_leftovers(Findings& warnings) const;

  std::string shown_;
  bool force_;
  Runtime runtime_;
  Site site_;
  ModeLimits mode_limits_;
  std::optional<Staging> staging_;
};

}  // namespace shardkit
