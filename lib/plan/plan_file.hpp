/// Plan files: a SavePlan as versioned JSON. docs/json.md has the schema.
#pragma once

#include <string>

#include "lib/plan/save_plan.hpp"

namespace shardkit {

/// What every plan file that we write starts with.
constexpr std::string_view kPlanFileStart = R"({"format": "shardkit-plan")";

[[nodiscard]] std::string encode_plan_file(const SavePlan& plan);

/// Fills `checkpoint` with the plan's entries, which have no data. Throws Fault, or Error if the
/// text is some other JSON or a plan of a later version.
void read_plan_file(std::string_view text, Checkpoint& checkpoint);

}  // namespace shardkit
