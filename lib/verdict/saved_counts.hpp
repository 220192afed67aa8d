/// The counts of its steps that a job saved, which tell the order of steps where names do not.
#pragma once

#include <map>
#include <string>

#include "lib/inventory/checkpoint.hpp"

namespace shardkit {

/// The counts by their keys.
using SavedCounts = std::map<std::string, int64_t>;

/// Adds the counts among the entries of the step's parts, and those in its JSON files of training
/// state.
void add_saved_counts(const Checkpoint& step, const Runtime& runtime, SavedCounts& counts);

/// By the first key of the profiles' list that both have. False if they share none.
[[nodiscard]] bool counts_more(const SavedCounts& a, const SavedCounts& b);

}  // namespace shardkit
