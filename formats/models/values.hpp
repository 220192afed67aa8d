/// The few questions that a mapping must ask of the values themselves.
#pragma once

#include "lib/model/checkpoint.hpp"
#include "lib/support/runtime.hpp"

namespace shardkit::models {

/// Whether two sound entries have the same dtype, shape and bits.
[[nodiscard]] bool have_same_bits(const Checkpoint& checkpoint, const Entry& a, const Entry& b,
                                  const Runtime& runtime);

/// Throws DamagedError if a record of these entries fails its CRC.
void require_undamaged(const Checkpoint& checkpoint, std::span<const Entry* const> entries,
                       const Runtime& runtime);

/// Reads all of the entry, and throws DamagedError if one of its records fails its CRC.
[[nodiscard]] bool is_all_zeros(const Checkpoint& checkpoint, const Entry& entry,
                                const Runtime& runtime);

}  // namespace shardkit::models
