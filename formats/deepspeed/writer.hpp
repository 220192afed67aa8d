#pragma once

#include "lib/format/write_job.hpp"

namespace shardkit::deepspeed {

/// The files that the same job would have saved at the layout's world size.
[[nodiscard]] CopyPlan plan_zero(const WriteJob& job);

}  // namespace shardkit::deepspeed
