#pragma once

#include <span>

#include "lib/model/checkpoint.hpp"

namespace shardkit {

/// Applies each `REGEX=TEXT` in turn to every key and nesting path. Throws if two keys would meet.
void rename_entries(Checkpoint& checkpoint, std::span<const std::string> rules);

}  // namespace shardkit
