#pragma once

#include "formats/common/write_job.hpp"
#include "lib/plan/save_plan.hpp"

namespace shardkit::dcp {

/// A DCP checkpoint in the portable form. `target` has the source's entries in their order, and
/// must outlive the result.
[[nodiscard]] CopyPlan plan_checkpoint(const WriteJob& job, const SavePlan& target,
                                       std::optional<int> zstd_level);

/// The length of the uncompressed record that we write for a chunk.
[[nodiscard]] int64_t record_bytes(DType dtype, Dims sizes);

}  // namespace shardkit::dcp
