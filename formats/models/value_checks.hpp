/// The few checks of a mapping that must read the values of tensors.
#pragma once

#include "lib/base/runtime.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

/// Whether two entries have the same dtype, shape and bits. Both must have passed the index checks.
[[nodiscard]] bool have_same_bits(const StateDict& state_dict, const Entry& a, const Entry& b,
                                  const Runtime& runtime);

/// Throws DamagedError if a record of these entries fails its CRC.
void require_undamaged(const StateDict& state_dict, std::span<const Entry* const> entries,
                       const Runtime& runtime);

/// Whether every byte of the entry is zero. Throws DamagedError if one of its records fails its
/// CRC.
[[nodiscard]] bool is_all_zeros(const StateDict& state_dict, const Entry& entry,
                                const Runtime& runtime);

}  // namespace shardkit::models
