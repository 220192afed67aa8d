#pragma once

#include <span>
#include <string>

#include "lib/model/checkpoint.hpp"

namespace shardkit {

/// Keeps the entries that match one of `include` (or any, if it is empty) and none of `exclude`,
/// with the findings that concern them. A glob that matches nothing gets a warning.
void select_entries(Checkpoint& checkpoint, std::span<const std::string> include,
                    std::span<const std::string> exclude);

}  // namespace shardkit
