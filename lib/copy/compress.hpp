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
  /// Any thread calls it, for several files at once.
  std::function<void(uint32_t file, int64_t offset, std::string_view bytes)> write;
  /// True if each write to a file must wait for the one before it.
  bool needs_order = false;
  /// How many files may be unfinished at once, and how many of their plain bytes may be held.
  size_t most_open = std::numeric_limits<size_t>::max();
  int64_t most_held_bytes = limits::kStateDictBytes;
  /// Optional. Called after a file's last write.
  std::function<void(uint32_t file, int64_t size)> close;
};

/// Collective. Writes the slots of a plan that has a zstd level, and tells the leader where each
/// came to lie. Each file is one member's, since its frames have no planned offsets.
///
/// Some items at a time are laid out plain, in up to half of the memory, and then compressed in
/// frames of a fixed plain size that lie in plan order. So the number of threads changes no byte.
/// `source` is the copier's, and is left with a budget for the rest of the memory.
[[nodiscard]] std::vector<ByteRange> copy_compressed(Source& source, Copier& copier,
                                                     const CopyPlan& plan, const Runtime& runtime,
                                                     const Streams& streams);

}  // namespace shardkit
