#pragma once

#include "lib/io/permissions.hpp"
#include "lib/model/checkpoint.hpp"

namespace shardkit {

/// Adds the local files and folders of `source`, so that an output is no more readable than they.
void limit_modes_by(const Checkpoint& source, ModeLimits& limits);

}  // namespace shardkit
