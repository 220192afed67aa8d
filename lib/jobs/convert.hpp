#pragma once

#include <string>

#include "lib/model/checkpoint.hpp"
#include "lib/support/runtime.hpp"
#include "shardkit/convert.hpp"

namespace shardkit {

/// Collective. convert(), with the team and the system calls of `runtime`.
ConvertReport run_conversion(const Checkpoint& source, const std::string& target,
                             const ConvertOptions& options, const Runtime& runtime);

}  // namespace shardkit
