#pragma once

#include <span>
#include <string>

#include "lib/jobs/locate.hpp"
#include "shardkit/checkpoint.hpp"

namespace shardkit {

/// One checkpoint with an origin for each location, of which there is at least one. No key may be
/// in two of them.
[[nodiscard]] Checkpoint read_checkpoint(std::span<const Location> locations,
                                         const Resources& resources);

/// open_checkpoint(), with `runtime` in the place of the options' resources.
[[nodiscard]] Checkpoint open_at(const std::string& path, const OpenOptions& options,
                                 const Runtime& runtime);

}  // namespace shardkit
