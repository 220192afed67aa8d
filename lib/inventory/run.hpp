/// Which entries of a folder are the steps of a run. Nothing here reads an index.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "lib/inventory/location.hpp"

namespace shardkit {

struct RunEntry : FileInfo {
  /// The entry's name, or a marker beside it, says that the save has not ended.
  bool is_unfinished = false;
  bool is_temporary = false;  ///< It gets another name once the save has ended.
  bool is_broken_link = false;
};

struct RunListing {
  std::vector<RunEntry> steps;  ///< Oldest first.
  /// The other numbered checkpoints, such as exports and resharded copies.
  std::vector<std::string> others;
};

/// The steps are the largest series of entries that are named alike but for their numbers, among
/// those that `glob` matches if it is not empty. Throws Error on a tie, where the names give no
/// order, and if the folder is one step.
[[nodiscard]] RunListing list_run(const Folder& run, const std::string& glob);

/// Given the relative paths of all checkpoints beneath a folder, the steps that they lie in if the
/// folder is a run of several. Empty if they are the parts of one step.
[[nodiscard]] std::vector<std::string> find_steps_among(std::span<const std::string> paths);

}  // namespace shardkit
