/// Digests and statistics of tensors.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/state_dict/findings.hpp"
#include "lib/state_dict/state_dict.hpp"
#include "shardkit/inspect.hpp"

namespace shardkit {

struct SummaryOptions {
  bool digests = false;
  bool statistics = false;
};

struct TensorSummary {
  std::optional<std::string> sha256;
  std::optional<Statistics> statistics;
};

/// Returns a summary for each entry, which is empty for objects and, with a warning, for foreign
/// tensors. Reads and checks every tensor of a state dict that has passed check_index(). Throws
/// DamagedError.
[[nodiscard]] std::vector<TensorSummary> summarize_tensors(const StateDict& state_dict,
                                                           SummaryOptions wanted,
                                                           const Runtime& runtime,
                                                           Findings& warnings);

}  // namespace shardkit
