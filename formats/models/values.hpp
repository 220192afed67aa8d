/// The few questions that a mapping must ask of the values themselves.
#pragma once

#include "lib/base/runtime.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

/// Whether two sound entries have the same dtype, shape and bits.
[[nodiscard]] bool have_same_bits(const StateDict& state_dict, const Entry& a, const Entry& b,
                                  const Runtime& runtime);

/// Throws DamagedError if a record of these entries fails its CRC.
void require_undamaged(const StateDict& state_dict, std::span<const Entry* const> entries,
                       const Runtime& runtime);

/// Reads all of the entry, and throws DamagedError if one of its records fails its CRC.
[[nodiscard]] bool is_all_zeros(const StateDict& state_dict, const Entry& entry,
                                const Runtime& runtime);

}  // namespace shardkit::models
