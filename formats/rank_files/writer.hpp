#pragma once

#include "lib/format/write_job.hpp"

namespace shardkit::rank_files {

/// Rank files for the world size and mesh of the job's layout, from a source that is rank files
/// too.
[[nodiscard]] CopyPlan plan_rank_files(const WriteJob& job);

}  // namespace shardkit::rank_files
