#pragma once

#include <span>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// A state dict of just some chunks of one entry, with only their files and records. The work of a
/// pass grows with the storage that it sees, so this does not share that of `state_dict`.
[[nodiscard]] StateDict isolate(const StateDict& state_dict, const Entry& entry,
                                std::span<const uint32_t> chunks);

[[nodiscard]] std::vector<uint32_t> all_chunks(const Entry& entry);

}  // namespace shardkit
