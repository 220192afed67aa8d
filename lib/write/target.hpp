#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "lib/io/sink.hpp"
#include "lib/state_dict/findings.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// One job's target: whether it may be written, where it is built, and its commit. The calls come
/// in the order in which they stand here, with those of Sink before commit(). A dry run leaves out
/// stage(), and all after require_room_for().
class Target : public Sink {
 public:
  /// Call it for each part that the job reads. Throws Error if the target overlaps it. A local
  /// output will be no more readable than it is.
  virtual void add_source(const StateDict& source) = 0;
  /// The same for a folder that holds the sources. No part of the output is more readable than it.
  virtual void add_source_folder(const std::string& path) = 0;
  /// As add_source_folder(), for a folder in which the target may lie too.
  virtual void add_enclosing_folder(const std::string& /*path*/) {}
  /// Throws Error if the target overlaps one of these files or folders, which need not be read.
  virtual void require_apart_from(std::span<const std::string> paths) = 0;

  /// Collective. Makes the place where the output is built.
  virtual void stage(Findings& warnings) = 0;

  /// The job's runtime, which has its scratch space beside a local target once that is staged.
  [[nodiscard]] virtual const Runtime& runtime() const = 0;

  /// Call it for each file `name` of the output that is a copy of `path`, beneath the source's
  /// `folder`.
  virtual void add_copy(const std::string& /*name*/, const std::string& /*path*/,
                        const std::string& /*folder*/) {}

  /// Makes the file `name` of the output a link to `destination`, where the target can hold links.
  virtual void make_link(const std::string& /*name*/, const std::string& /*destination*/) {}

  /// Whether staged_path() can be called.
  [[nodiscard]] virtual bool can_read_back() const { return false; }
  /// Where the file `name` of the output lies on this host, once it is written.
  [[nodiscard]] virtual std::string staged_path(const std::string& /*name*/) const {
    throw std::logic_error("the target cannot be read back");
  }

  /// Collective. Throws Error, on the leader, if the target may not be replaced by these files, or
  /// could not publish them.
  virtual void require_room_for(std::span<const OutputFile> files) = 0;

  /// On the leader, once all of `files` are written. If this throws, the target is as it was.
  virtual void commit(std::span<const OutputFile> files) = 0;
};

/// `path` is the path or URL as the user typed it.
[[nodiscard]] std::unique_ptr<Target> make_target(std::string path, bool force, Runtime runtime);

/// A target on a file system. It is built in a hidden folder, and renamed into place.
[[nodiscard]] std::unique_ptr<Target> make_local_target(std::string path, bool force,
                                                        Runtime runtime);

/// The files by which a reader would take a folder for a checkpoint: those that are one by
/// themselves, then the indexes, and then those that say a save has ended. A file of no planned
/// size counts as an index if `was_written` says so of its name.
[[nodiscard]] std::array<std::vector<std::string>, 3> names_to_publish_last(
    std::span<const OutputFile> files, const std::function<bool(const std::string&)>& was_written);

}  // namespace shardkit
