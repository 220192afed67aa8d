#pragma once

#include <set>

#include "lib/read/source.hpp"

namespace shardkit {

/// The chunk whose header tells a tensor's form: the first that is not empty, if any is not.
/// Nothing for an object, and where that chunk cannot be read.
[[nodiscard]] std::optional<ChunkRef> first_stored_chunk(const Checkpoint& checkpoint,
                                                         const Entry& entry);

/// Reads one header of each tensor but those in `skipped`, for Source::form_of(). Throws
/// DamagedError.
void learn_forms(Source& source, const std::set<const Entry*>& skipped = {});

/// Says that the values of a foreign tensor were passed over.
[[nodiscard]] Finding unreadable_warning(const Source& source, const Entry& entry);

}  // namespace shardkit
