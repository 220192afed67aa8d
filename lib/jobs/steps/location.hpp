/// Which step a path means. Nothing here reads an index.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/jobs/locate.hpp"

namespace shardkit {

struct StepLocation {
  std::string path;
  /// The step's folder, or a view of its folder that shows only the one file that it is.
  Folder folder;
  bool is_one_file = false;
  /// The folder's own checkpoint, or the only one beneath it.
  std::optional<Location> main;
  /// False if the folder may yet turn out to be a run with no pointer.
  bool is_surely_a_step = false;
  /// If a pointer led here: the names of the checkpoints beside that pointer which are no steps.
  std::vector<std::string> others_in_run;
  /// The name of that pointer.
  std::string pointer_file;
};

/// Follows a run's pointer. Throws Error if there is nothing at `path`, or a file that is no
/// checkpoint.
[[nodiscard]] StepLocation locate_step(const std::shared_ptr<const Store>& store,
                                       const std::string& path);

/// The same for an entry of a run, which is a step whatever it holds.
[[nodiscard]] StepLocation locate_step_in(const Folder& run, const FileInfo& entry);

}  // namespace shardkit
