/// Learning how each tensor lies in its records: its strides, its scale and its class.
#pragma once

#include <set>

#include "lib/read/record_reader.hpp"

namespace shardkit {

/// The chunk whose header gives a tensor's StorageLayout: the first that is not empty, or else the
/// last. Returns nothing for an object, and where that chunk cannot be read.
[[nodiscard]] std::optional<ChunkRef> first_stored_chunk(const StateDict& state_dict,
                                                         const Entry& entry);

/// The layout of a computed record. The strides are those of the record's dims in the storage of
/// its first input. They tell only which order of reads is cheap. Throws DamagedError.
[[nodiscard]] StorageLayout layout_of_computed(RecordReader& reader,
                                               const ComputedRecord& computed);

/// Reads one header of each tensor but those in `skipped`, for Source::storage_layout_of(). Throws
/// DamagedError.
void read_storage_layouts(Source& source, const std::set<const Entry*>& skipped = {});

/// A warning that the values of a foreign tensor were passed over.
[[nodiscard]] Finding unreadable_warning(const Source& source, const Entry& entry);

}  // namespace shardkit
