/// Finding the step of a run to resume from.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/validate.hpp"

namespace shardkit {

struct PassedOver {
  std::string path;
  Finding reason;
};

struct LatestOptions {
  ValidationLevel level = ValidationLevel::headers;
  /// Told of each step as soon as it is passed over, since judging the next may take long.
  std::function<void(const PassedOver&)> on_pass_over;
};

struct LatestReport {
  std::optional<std::string> path;      ///< Nothing if no step is sound.
  std::vector<PassedOver> passed_over;  ///< Newest first.
};

/// The newest step in `run_folder` that validates, by the natural order of the steps' names. Only
/// proven damage is passed over. A step that cannot be judged throws Error, so that no job rolls
/// back by accident.
[[nodiscard]] LatestReport find_latest(const std::string& run_folder,
                                       const LatestOptions& options = {},
                                       const Resources& resources = {});

}  // namespace shardkit
