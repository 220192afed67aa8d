#pragma once

#include <span>

#include "lib/model/checkpoint.hpp"

namespace shardkit {

/// Applies each `REGEX=TEXT` in turn to every key and nesting path. Throws if two keys would meet.
[[nodiscard]] Checkpoint rename_entries(const Checkpoint& source,
                                        std::span<const std::string> rules);

}  // namespace shardkit
