#pragma once

#include <string>

#include "lib/copy/copy_plan.hpp"
#include "lib/io/sink.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/read/source.hpp"

namespace shardkit {

struct CopyOutcome {
  int64_t written_bytes = 0;
  std::vector<CastLosses> losses;  ///< What the cast of each item lost.
};

/// Collective. Carries out `plan` beneath `folder` of the sink, checks every record of the source,
/// and makes the files durable. Several plans may fill one sink, but none of a plan's files may be
/// there yet. The outcome is whole only on the leader.
CopyOutcome run_copy_plan(Source& source, const CopyPlan& plan, Sink& sink,
                          const std::string& folder);

}  // namespace shardkit
