#pragma once

#include <atomic>
#include <chrono>
#include <optional>

namespace shardkit {

/// The attempts at one request.
class Retries {
 public:
  /// Without `most_attempts` they go on for long enough to outlast a minute's outage. `cancel` may
  /// be null.
  Retries(std::optional<int> most_attempts, const std::atomic<bool>* cancel)
      : most_attempts_(most_attempts), cancel_(cancel) {}

  /// After a failed attempt: waits, unless that was the last. Throws Error if it is cancelled.
  [[nodiscard]] bool pause_for_another();

  [[nodiscard]] int attempts() const { return attempts_; }

 private:
  std::optional<int> most_attempts_;
  const std::atomic<bool>* cancel_;
  int attempts_ = 1;
  std::chrono::steady_clock::time_point first_failure_;
};

}  // namespace shardkit
