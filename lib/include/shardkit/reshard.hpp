/// Writing a checkpoint in another layout.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardkit/plan.hpp"

namespace shardkit {

struct ReshardOptions {
  LayoutOptions layout;
  std::optional<int> zstd_level;
  /// Replace a checkpoint at the target, once the new one is complete.
  bool force = false;
};

struct ReshardReport {
  std::int64_t written_bytes = 0;
  std::vector<Finding> warnings;
};

/// Writes DCP, except that rank files stay rank files. Every record that is read is checked.
/// `target` appears whole and synced, or is left as it was.
/// A program that may meet a file size limit should ignore SIGXFSZ. convert() has more options.
ReshardReport reshard(const Checkpoint& source, const std::string& target,
                      const ReshardOptions& options, const Resources& resources = {});

}  // namespace shardkit
