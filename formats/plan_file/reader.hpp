/// Plan files: boxes and their owners as versioned JSON. docs/json.md has the schema.
#pragma once

#include <string_view>

#include "lib/state_dict/builder.hpp"

namespace shardkit::plan_file {

constexpr const char* kFormatTag = "shardkit-plan";
constexpr int64_t kVersion = 1;

/// Adds the entries of one part of the plan, which have no data. Throws Fault, or Error if the text
/// is some other JSON or a plan of a later version.
void read_plan(std::string_view text, size_t part, StateDictBuilder& builder);

}  // namespace shardkit::plan_file
