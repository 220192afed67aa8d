#pragma once

#include <vector>

#include "lib/copy/copier.hpp"

namespace shardkit {

/// How many threads can compress at `level` within the memory. Throws if not even one can, or if
/// zstd has no such level.
[[nodiscard]] int compression_threads(int level, const Resources& resources);

/// Carries out a plan that has a zstd level, and returns where each slot came to lie.
///
/// Some items at a time are laid out plain in a scratch file, and then compressed in frames of a
/// fixed plain size that are written in plan order. So the source is read once whatever the change
/// of layout, the memory is bounded, and the number of threads changes no byte.
[[nodiscard]] std::vector<ByteRange> copy_compressed(Copier& copier, const CopyPlan& plan,
                                                     const Runtime& runtime, Writable& files);

}  // namespace shardkit
