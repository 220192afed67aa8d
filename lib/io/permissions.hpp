/// Who may read an output. A file system that keeps no modes is left to itself, as cp leaves it.
#pragma once

#include <sys/stat.h>

#include <map>
#include <optional>
#include <span>
#include <string>

#include "lib/base/requests.hpp"

namespace shardkit {

/// The most that an output may allow its group and others, given what it was made from.
class ModeLimits {
 public:
  /// Limits the output by source files whose contents may go into any file of the output.
  void add_data_files(std::span<const std::string> paths, const RequestPolicy& policy);
  /// Limits the output by a source folder that holds such files.
  void add_data_folder(const std::string& path);
  /// The file `name` of the output is a copy of `path`, which lies beneath the source's `folder`.
  struct Copy {
    std::string name;
    std::string path;
    std::string folder;
  };
  /// Each original limits its copy and the folders that are copied with it, and nothing else.
  void add_copies(std::span<const Copy> copies, const RequestPolicy& policy);

  /// The most that an output of one file may allow.
  [[nodiscard]] mode_t for_lone_file() const;

  /// Removes the permissions that are not allowed from `output` and all beneath it.
  /// `keeps_top_mode` says that the mode of `output` itself will be replaced by the target's, so
  /// that it protects nothing.
  void apply(const std::string& output, bool keeps_top_mode, const RequestPolicy& policy) const;

 private:
  mode_t files_ = ACCESSPERMS;
  mode_t folders_ = ACCESSPERMS;
  /// The limits of the copied files, by their names in the output.
  std::map<std::string, mode_t> copies_;
};

/// The mode, owner, group and access lists of a target that the output takes the place of.
class Ownership {
 public:
  /// Returns nothing if there is no such file or folder.
  [[nodiscard]] static std::optional<Ownership> of(const std::string& path);

  /// Whether this process may give a new file or folder the same owner and group.
  [[nodiscard]] bool can_be_given() const;

  /// Makes what is created in the private `folder` inherit what it would in the target.
  void pass_down_through(const std::string& folder) const;

  /// Gives `path` this mode, owner, group and access lists. Where the group cannot be kept, the new
  /// one gets no more than others. A folder stays writable by its owner, since it could not be
  /// moved otherwise.
  void give_to(const std::string& path) const;

  /// Makes a published folder read-only again, if the target was.
  void restore_owner_mode(const std::string& path) const;

 private:
  struct stat status_ {};
  std::string access_list_;
  std::string default_list_;
};

}  // namespace shardkit
