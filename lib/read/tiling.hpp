/// Cutting a box into tiles that fit a buffer.
#pragma once

#include <functional>

#include "lib/geometry/box.hpp"

namespace shardkit {

using BoxVisitor = std::function<void(Box)>;

/// Visits bands of at most `most_elements`, in row-major order. A band is contiguous in `box`, and
/// so in every row-major chunk that it crosses; a row that is too long is cut in its turn.
/// Bands end at an edge of `chunks` where they can, so that small records are not cut.
void for_each_band(BoxView box, int64_t most_elements, const BoxList& chunks,
                   const BoxVisitor& visit);

/// Visits blocks of at most `most_elements` that make long runs both in row-major order and in
/// memory with `strides`, for a source that is transposed.
void for_each_block(BoxView box, int64_t most_elements, Dims strides, const BoxVisitor& visit);

/// Visits runs of rows, of `least_elements` or more where there are enough, that cut no chunk.
void for_each_uncut_slab(Dims shape, int64_t least_elements, const BoxList& chunks,
                         const BoxVisitor& visit);

}  // namespace shardkit
