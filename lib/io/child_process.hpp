#pragma once

#include <atomic>
#include <string>
#include <vector>

namespace shardkit {

struct ChildOutcome {
  bool has_succeeded = false;
  std::string output;
  std::string errors;
};

/// Runs a program from the PATH, with no shell, and waits for it. Throws Error if it cannot be
/// started, or if `cancel` is set and turns true, which ends the program.
[[nodiscard]] ChildOutcome run_child(std::vector<std::string> command,
                                     const std::atomic<bool>* cancel);

}  // namespace shardkit
