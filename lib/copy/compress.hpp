#pragma once

#include <limits>
#include <vector>

#include "lib/base/limits.hpp"
#include "lib/copy/copier.hpp"

namespace shardkit {

/// How many threads can compress at `level` within the memory. Throws if not even one can, or if
/// zstd has no such level.
[[nodiscard]] int compression_threads(int level, const Resources& resources);

/// Files that are each written from start to end.
struct Streams {
  /// Called for one frame at a time, in the order of each file's bytes.
  std::function<void(uint32_t file, int64_t offset, std::string_view bytes)> append;
  /// How many files may be unfinished at once, and how much scratch space their plain bytes may
  /// take.
  size_t most_open = std::numeric_limits<size_t>::max();
  int64_t most_scratch_bytes = limits::kStateDictBytes;
  /// Optional. Called after a file's last write.
  std::function<void(uint32_t file, int64_t size)> close;
};

/// Collective. Writes the slots of a plan that has a zstd level, and tells the leader where each
/// came to lie. Each file is one member's, since its frames have no planned offsets.
///
/// Some items at a time are laid out plain in a scratch file, and then compressed in frames of a
/// fixed plain size that are written in plan order. So the memory is bounded, and the number of
/// threads changes no byte.
[[nodiscard]] std::vector<ByteRange> copy_compressed(Copier& copier, const CopyPlan& plan,
                                                     const Runtime& runtime,
                                                     const Streams& streams);

}  // namespace shardkit
