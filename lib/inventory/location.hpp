/// Which step a path means, and what lies where.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/format/format.hpp"

namespace shardkit {

/// A part that has been recognised but not read.
struct Location {
  std::string path;
  Folder folder;
  std::string file;  ///< As ReadRequest::file.
  const Format* format = nullptr;
  size_t part = 0;  ///< As ReadRequest::part.

  /// Whether the part is just the file at `path`, and not a folder's files or those of an index.
  [[nodiscard]] bool is_single_file() const {
    return path != folder.path() && format->role_of(file) != FileRole::index;
  }
};

/// Has the part's format read it. The entries have no roles yet.
[[nodiscard]] StateDict read_index(const Location& location, const Resources& resources);

/// A run names its newest step in a small file, or by a link.
struct Pointer {
  std::string name;  ///< The name of the file or the link.
  std::string tag;   ///< What it says.
  bool is_link = false;
  /// The entry of the same folder that it leads to; nothing if that is not there.
  std::optional<FileInfo> step;
};

/// The folder's pointers, in order of precedence.
[[nodiscard]] std::vector<Pointer> read_pointers(const Folder& folder);

/// The run whose pointer led to a step.
struct RunAround {
  Folder folder;
  std::string prefix;  ///< The way to it from the path that was given, with a slash; or nothing.
  std::vector<Pointer> pointers;  ///< The first leads to the step, and the others may.
  /// The names of the checkpoints beside the pointer, or above it, that are no steps.
  std::vector<std::string> others;
  /// All else that lies on the way from the path that was given, named as from the run.
  std::vector<std::string> above = {};
};

struct StepLocation {
  std::string path;
  /// The step's folder, or a view of its folder that shows only the one file that it is.
  Folder folder;
  bool is_one_file = false;
  /// Set if the path names one part, or all else at the path lies inside or loose around one.
  std::optional<Location> outermost;
  /// False if the folder may yet turn out to be a run with no pointer.
  bool is_surely_a_step = false;
  std::optional<RunAround> run;
};

/// Recognising a folder may take reading, so a finder remembers what it has found of each.
class Finder {
 public:
  /// The format of the part that the folder itself is; null if it is none.
  [[nodiscard]] const Format* format_of(const Folder& folder);

  /// Whether any part, even a single file, lies in the folder or up to three levels beneath it.
  [[nodiscard]] bool holds_checkpoint(const Folder& folder, int levels_left = kLevels);

  /// Follows a run's pointer. Throws Error if there is nothing at `path`, or a file that is no
  /// checkpoint.
  [[nodiscard]] StepLocation locate_step(const std::shared_ptr<const Store>& store,
                                         const std::string& path);

  /// The same for an entry of a run, which is a step whatever it holds.
  [[nodiscard]] StepLocation locate_step_in(const Folder& run, const FileInfo& entry);

 private:
  static constexpr int kLevels = 3;

  Location locate_file(const std::shared_ptr<const Store>& store, const std::string& path,
                       const FileInfo& file);
  StepLocation locate_step_of_file(const std::shared_ptr<const Store>& store,
                                   const std::string& path, const FileInfo& file);
  StepLocation locate_step_of_folder(const Folder& folder);
  std::optional<StepLocation> locate_pointed_step(const Folder& folder, const std::string& prefix,
                                                  const std::vector<std::string>& state_above);
  void find_outermost(const Folder& folder, int levels_left, std::vector<Location>& found);
  std::vector<std::string> find_others_in_run(const Folder& run, const FileInfo& pointed);

  std::map<std::string, const Format*> formats_;  ///< By the folder's path.
};

}  // namespace shardkit
