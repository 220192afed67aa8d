/// Warnings of what a rewrite loses or cannot fit to a new job, whatever format it writes.
#pragma once

#include "lib/write/write_plan.hpp"

namespace shardkit {

/// Adds the warnings that the part's index and layout give reason for.
void warn_before_writing(PartPlan& part);

}  // namespace shardkit
