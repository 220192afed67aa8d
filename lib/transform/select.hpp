#pragma once

#include <span>
#include <string>

#include "lib/model/checkpoint.hpp"

namespace shardkit {

/// The entries that match one of `include` (or all, if it is empty) and none of `exclude`, with the
/// findings that concern them. Empty containers are selected likewise. A glob that matches nothing
/// gets a warning.
[[nodiscard]] Checkpoint select_entries(const Checkpoint& source,
                                        std::span<const std::string> include,
                                        std::span<const std::string> exclude);

}  // namespace shardkit
