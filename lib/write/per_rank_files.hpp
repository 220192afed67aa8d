/// Files of one rank's own state that a write copies, and that no format's writer looks into.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "lib/write/write_plan.hpp"

namespace shardkit {

/// A file that a new rank needs, and gets from an old one.
struct RepeatedFile {
  std::string name;  ///< Relative to the step, as `original` is.
  std::string original;
};

/// Judges each series of per-rank files among `copied`, if the number of ranks changes. One that
/// holds data positions is a loss. For any other, this returns the files that the new ranks lack.
[[nodiscard]] std::vector<RepeatedFile> plan_per_rank_files(WritePlan& plan,
                                                            const std::set<std::string>& copied);

/// Adds the loss `unused-flag` if --exclude, --rename or --set matches a key in the files that a
/// part carries along whole.
void warn_of_flags_on_carried_files(WritePlan& plan);

}  // namespace shardkit
