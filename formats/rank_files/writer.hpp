#pragma once

#include "formats/common/write_job.hpp"
#include "lib/layout/layout.hpp"

namespace shardkit::rank_files {

/// Rank files for the layout's world size and mesh, from a source that is rank files too.
/// Flat optimizer state has been padded for that size.
[[nodiscard]] CopyPlan plan_rank_files(const WriteJob& job, const Layout& layout);

}  // namespace shardkit::rank_files
