/// Choosing the step to resume from, among a run's steps and all else that lies beside them.
#pragma once

#include "lib/verdict/run_judge.hpp"

namespace shardkit {

/// Does the work of find_latest().
[[nodiscard]] LatestReport choose_step(RunJudge& judge, const RunListing& listing,
                                       ValidationLevel level,
                                       const std::function<void(const PassedOver&)>& on_pass_over);

}  // namespace shardkit
