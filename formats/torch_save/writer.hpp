#pragma once

#include "lib/format/write_job.hpp"

namespace shardkit::torch_save {

/// One torch.save file with the nesting and the objects restored, as dcp_to_torch_save makes it.
[[nodiscard]] CopyPlan plan_torch_file(const WriteJob& job);

}  // namespace shardkit::torch_save
