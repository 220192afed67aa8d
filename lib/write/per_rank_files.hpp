/// Files of one rank's own state that a write copies, and that no format's writer looks into.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "lib/write/write_plan.hpp"

namespace shardkit {

/// The files that new ranks need, and get from old ones. Names are relative to the step.
struct RepeatedFiles {
  struct Copy {
    std::string name;
    std::string original;
  };

  std::vector<Copy> copies;
  /// The old files whose names hold the number of ranks. The output has only their copies.
  std::set<std::string> replaced;
};

/// Judges each series of per-rank files among `copied`, if the number of ranks changes. One that
/// holds data positions is a loss. For any other, this returns the files that the new ranks lack.
[[nodiscard]] RepeatedFiles plan_per_rank_files(WritePlan& plan,
                                                const std::set<std::string>& copied);

/// Adds the loss `unused-flag` if --exclude, --rename or --set matches a key in the files that a
/// part carries along whole.
void warn_of_flags_on_carried_files(WritePlan& plan);

}  // namespace shardkit
