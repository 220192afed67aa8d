#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/support/runtime.hpp"
#include "shardkit/validate.hpp"

namespace shardkit {

struct PassedOver {
  std::string path;
  Finding reason;
};

/// The newest step of a run that validates, by the natural order of the steps' names; nothing if
/// none does. Only proven damage is passed over, and `pass_over` is told of each such step.
/// A step that cannot be judged throws Error, so that no job rolls back by accident.
[[nodiscard]] std::optional<std::string> find_latest(
    const std::string& run_folder, ValidationLevel level, const Runtime& runtime,
    const std::function<void(const PassedOver&)>& pass_over);

}  // namespace shardkit
