/// Transforms that change what the records of objects hold.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "lib/read/record_parser.hpp"
#include "lib/read/source.hpp"

namespace shardkit {

/// Returns the record that is to stand for `record`, or null to keep that. Any thread may call it.
using EditRecord = std::function<std::shared_ptr<const Readable>(
    const Entry& entry, RecordParser& parser, const std::shared_ptr<const Readable>& record)>;

/// The source with `edit` applied to each record of `entries` that has headers and can be read.
/// Returns nothing if no record changes. Throws DamagedError.
[[nodiscard]] std::optional<StateDict> edit_records(Source& source,
                                                    std::span<const Entry* const> entries,
                                                    const EditRecord& edit);

/// Serves a write that leaves keys out. A record that is copied whole has all of each storage that
/// it views, and the rest of that may be such a key's values. This puts zeros in their place.
/// Requires read_storage_layouts().
[[nodiscard]] std::optional<StateDict> blank_unviewed(Source& source);

}  // namespace shardkit
