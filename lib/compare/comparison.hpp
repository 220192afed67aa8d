/// Comparing two state dicts, by their plans or by their values.
#pragma once

#include <span>
#include <vector>

#include "lib/state_dict/state_dict.hpp"
#include "shardkit/compare.hpp"

namespace shardkit {

/// Two objects, or two tensors of one shape whose dtypes can be compared.
struct EntryPair {
  const Entry* a = nullptr;
  const Entry* b = nullptr;
};

/// Throws DamagedError if the index has errors. The findings name the state dict, since their
/// relative file names would not tell which of the two is damaged.
void require_sound(const StateDict& state_dict, bool with_data, const Resources& resources);

/// Reports what keys, shapes and dtypes tell, and returns the pairs that are left to look into.
[[nodiscard]] std::vector<EntryPair> match_entries(const StateDict& a, const StateDict& b,
                                                   const CompareOptions& options,
                                                   DiffReport& result);

/// Puts the differences of one part in the natural order of their keys.
void sort_by_key(std::vector<Difference>& differences);

/// Compares the values if `options.values` is set, and else the layouts. Throws DamagedError if
/// what is to be compared cannot be read.
[[nodiscard]] DiffReport run_comparison(const StateDict& a, const StateDict& b,
                                        const CompareOptions& options, const Runtime& runtime);

/// Streams both sides, checks every record and replica of both, and adds the differences to
/// `result`.
void compare_values(const StateDict& a, const StateDict& b, std::span<const EntryPair> pairs,
                    std::optional<Tolerance> tolerance, const Runtime& runtime, DiffReport& result);

}  // namespace shardkit
