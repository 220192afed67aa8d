/// The limits that a batch system or a container puts on this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace shardkit {

struct CgroupLimits {
  std::optional<int> cores;  ///< A quota of CPU time, rounded up.
  std::optional<std::int64_t> memory_bytes;
};

/// The tightest of the process's control group and of those above it, under version 1 or 2. `root`
/// stands for the root of the file system.
[[nodiscard]] CgroupLimits read_cgroup_limits(const std::string& root);

/// Those of this process, as they were when it first asked.
[[nodiscard]] const CgroupLimits& cgroup_limits();

}  // namespace shardkit
