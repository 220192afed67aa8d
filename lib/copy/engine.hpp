#pragma once

#include <string>

#include "lib/copy/copy_plan.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/read/source.hpp"

namespace shardkit {

struct CopyOutcome {
  int64_t written_bytes = 0;
  std::vector<CastLosses> losses;  ///< By item.
};

/// Collective. Carries out `plan` at `root`, checks every record of the source, and syncs. Missing
/// folders are made, so several plans may fill one tree, but none of the plan's files may exist.
/// The outcome is whole only on the leader. `shown_root` is for messages.
CopyOutcome run_copy_plan(Source& source, const CopyPlan& plan, const std::string& root,
                          const std::string& shown_root);

}  // namespace shardkit
