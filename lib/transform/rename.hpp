#pragma once

#include <span>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Applies each `REGEX=TEXT` in turn to every key and nesting path. Throws if two keys would meet.
[[nodiscard]] StateDict rename_entries(const StateDict& source, std::span<const std::string> rules);

/// A path for `key`: the old steps that it still begins and ends with, and one new step for what
/// lies between them.
[[nodiscard]] NestingPath keep_ends_of_path(std::span<const PathStep> old_steps,
                                            const std::string& key);

}  // namespace shardkit
