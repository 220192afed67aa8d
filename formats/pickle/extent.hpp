#pragma once

#include "lib/io/readable.hpp"

namespace shardkit::pickle {

/// The bytes of the pickle that starts at `offset`, for a file in which other data follows it.
/// Reads at most a block past its end. Throws a `truncated-file` Fault if the file ends first.
[[nodiscard]] ByteRange find_extent(const Readable& file, int64_t offset);

}  // namespace shardkit::pickle
