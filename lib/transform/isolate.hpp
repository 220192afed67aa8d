#pragma once

#include <span>

#include "lib/model/checkpoint.hpp"

namespace shardkit {

/// A checkpoint of just some chunks of one entry, with only their files and records. The work of a
/// pass grows with the storage that it sees, so this does not share that of `checkpoint`.
[[nodiscard]] Checkpoint isolate(const Checkpoint& checkpoint, const Entry& entry,
                                 std::span<const uint32_t> chunks);

[[nodiscard]] std::vector<uint32_t> all_chunks(const Entry& entry);

}  // namespace shardkit
