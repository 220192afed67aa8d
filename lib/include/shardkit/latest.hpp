/// The steps of a run, and the one to resume from.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/validate.hpp"

namespace shardkit {

/// The steps of a run are a series of its files or folders that are named alike but for their
/// numbers. A step is sound if it validates, has weights, has what its framework requires, and has
/// the training state and the end markers of the sound steps just before it.
struct RunOptions {
  /// By default find_latest() reads every byte of the step that it gives, and list_steps() reads
  /// only headers.
  std::optional<ValidationLevel> level;
  /// If not empty, only the files or folders whose names match this glob can be steps.
  std::string steps;
  /// Accept a step that lacks what its framework requires or the earlier ones have.
  bool allow_partial = false;
  /// Globs of keys whose damage does not count, such as a best loss that starts at infinity.
  std::vector<std::string> exclude;
};

struct PassedOver {
  std::string path;
  Finding reason;
};

struct LatestReport {
  std::optional<std::string> path;      ///< Absent if no step is sound.
  std::vector<PassedOver> passed_over;  ///< Newest first.
  /// The names of the run's other checkpoints, which were not taken for steps.
  std::vector<std::string> others;
  std::vector<Finding> warnings = {};  ///< About the step at `path`.
};

/// The newest sound step. A step that cannot be judged, a failed read and a choice that would
/// rest on a guess throw Error, so that no job rolls back by accident. `on_pass_over` is told of
/// each step as soon as it is passed over, since judging the next may take long.
[[nodiscard]] LatestReport find_latest(
    const std::string& run_folder, const RunOptions& options = {}, const Resources& resources = {},
    const std::function<void(const PassedOver&)>& on_pass_over = {});

enum class Verdict : std::uint8_t { sound, unsound, unknown };

struct StepSummary {
  std::string path;
  Verdict verdict = Verdict::sound;
  std::optional<Finding> finding;  ///< The reason, unless it is sound.
  std::int64_t bytes = 0;          ///< The size of all its files.
  /// The format of the step's first part that may hold the weights.
  std::optional<std::string> format;
  std::optional<int> world_size;  ///< The largest world size among its parts.
};

struct RunReport {
  std::vector<StepSummary> steps;   ///< Oldest first.
  std::vector<std::string> others;  ///< As in LatestReport.
};

/// Judges every step. One that cannot be judged is listed as unknown.
[[nodiscard]] RunReport list_steps(const std::string& run_folder, const RunOptions& options = {},
                                   const Resources& resources = {});

}  // namespace shardkit
