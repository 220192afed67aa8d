/// Visiting many records for their headers or their small values, with few requests.
#pragma once

#include <functional>
#include <span>

#include "lib/read/box_reader.hpp"

namespace shardkit {

/// Calls `visit` once for each position in `chunks`, on the threads of the source's budget. Records
/// that are neighbours in a file go to one reader, which has read their headers ahead, and the
/// smallest of them whole. If visits throw DamagedError, that of the earliest position is thrown.
void visit_headers(Source& source, std::span<const ChunkRef> chunks,
                   const std::function<void(BoxReader&, size_t position)>& visit);

}  // namespace shardkit
