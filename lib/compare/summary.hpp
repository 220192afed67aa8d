/// Digests and statistics of entries.
#pragma once

#include <map>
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
  /// Digest the objects too, and all that a tensor's elements do not show.
  bool further_digests = false;
};

struct ItemSummary;

/// The fields mean what those of EntryDetails do.
struct EntrySummary {
  std::optional<std::string> sha256;
  std::optional<Statistics> statistics;
  std::map<std::string, std::string> further_sha256;
  std::optional<std::vector<ItemSummary>> items;
};

struct ItemSummary {
  EntryInfo info;
  EntrySummary summary;
};

/// Returns a summary for each entry, and warns of foreign tensors, whose elements cannot be read.
/// Reads and checks every record of a state dict that has passed check_index(). Throws
/// DamagedError.
[[nodiscard]] std::vector<EntrySummary> summarize_entries(const StateDict& state_dict,
                                                          SummaryOptions wanted,
                                                          const Runtime& runtime,
                                                          Findings& warnings);

}  // namespace shardkit
