/// Which entries of a folder are the steps of a run. Nothing here reads an index.
#pragma once

#include <functional>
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

/// Entries that are named alike but for their numbers, oldest first.
using RunSeries = std::vector<RunEntry>;

struct RunListing {
  RunSeries steps;
  /// The other numbered checkpoints, such as exports and resharded copies.
  std::vector<RunSeries> others;
  /// The checkpoints under names such as "last" or "best", which give them no place among the
  /// steps.
  std::vector<RunEntry> kept_copies;
};

/// The steps are the largest series among the entries that `glob` matches, if it is not empty.
/// A series for which `can_resume` holds comes before any for which it does not. Throws Error on a
/// tie, where the names give no order, and if the folder is one step.
[[nodiscard]] RunListing list_run(const Folder& run, const std::string& glob,
                                  const std::function<bool(const RunSeries&)>& can_resume);

/// Whether the step that `a` names is later than that of `b`, though they may be named differently.
[[nodiscard]] bool names_a_later_step(const std::string& a, const std::string& b);

/// Given the relative paths of all checkpoints beneath a folder, the steps that they lie in if the
/// folder is a run of several. Empty if they are the parts of one step.
[[nodiscard]] std::vector<std::string> find_steps_among(std::span<const std::string> paths);

}  // namespace shardkit
