#pragma once

#include "lib/format/write_job.hpp"

namespace shardkit::dcp {

/// A DCP checkpoint in the portable form, cut as the job's save plan says.
[[nodiscard]] CopyPlan plan_checkpoint(const WriteJob& job);

/// The length of the uncompressed record that we write for a chunk.
[[nodiscard]] int64_t record_bytes(DType dtype, Dims sizes);

}  // namespace shardkit::dcp
