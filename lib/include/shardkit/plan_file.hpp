/// Saving a plan. open_checkpoint() and LayoutOptions::plan_file read the result.
#pragma once

#include <string>

#include "shardkit/checkpoint.hpp"
#include "shardkit/report_file.hpp"

namespace shardkit {

[[nodiscard]] ReportFile claim_plan_file(const std::string& path);

/// Writes the boxes and owners of `plan`, such as PlanReport::plan. Throws DamagedError if they are
/// not sound.
void write_plan_file(const Checkpoint& plan, const ReportFile& file);

}  // namespace shardkit
