#pragma once

#include <set>

#include "lib/read/record_reader.hpp"

namespace shardkit {

/// The chunk whose header tells a tensor's form: the first that is not empty, if any is not.
/// Nothing for an object, and where that chunk cannot be read.
[[nodiscard]] std::optional<ChunkRef> first_stored_chunk(const StateDict& state_dict,
                                                         const Entry& entry);

/// The strides are those of the record's dims in the storage of its first input. They tell only
/// which order of reads is cheap. Throws DamagedError.
[[nodiscard]] StoredForm form_of_computed(RecordReader& reader, const ComputedRecord& computed);

/// Reads one header of each tensor but those in `skipped`, for Source::form_of(). Throws
/// DamagedError.
void learn_forms(Source& source, const std::set<const Entry*>& skipped = {});

/// Says that the values of a foreign tensor were passed over.
[[nodiscard]] Finding unreadable_warning(const Source& source, const Entry& entry);

}  // namespace shardkit
