#pragma once

#include "lib/io/permissions.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Adds the local files and folders of `source`, so that an output is no more readable than they.
void limit_modes_by(const StateDict& source, ModeLimits& limits);

}  // namespace shardkit
