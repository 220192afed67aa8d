/// Load plans: what a rank must read from the stored chunks to fill the boxes that it holds.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "lib/layout/layout.hpp"

namespace shardkit {

struct ReadItem {
  uint32_t stored = 0;  ///< The chunk to read.
  uint32_t wanted = 0;  ///< The box to fill.
  Box region;           ///< What the two boxes share, in the whole tensor's coordinates.
};

/// The reads that fill `wanted` from `stored`, in PyTorch's order. Elements that no chunk holds get
/// no read; find_coverage() reports those.
[[nodiscard]] std::vector<ReadItem> plan_reads(const BoxList& stored, const BoxList& wanted);

struct EntryReads {
  const Entry* stored = nullptr;
  std::vector<ReadItem> reads;
};

struct LoadPlan {
  std::vector<EntryReads> entries;
  /// What would stop the load (`missing-key`, `size-mismatch`), and warnings.
  Findings findings;
};

/// Plans the load of `wanted`, each with the boxes that one rank holds. Keys that only the state
/// dict has are passed over; `allow_partial` makes a missing one a warning.
[[nodiscard]] LoadPlan make_load_plan(const StateDict& stored, std::span<const Entry> wanted,
                                      bool allow_partial);

/// For each entry whose key names a rank, the one rank that loads it.
using KeyRanks = std::vector<std::optional<int64_t>>;

/// The entries with just the boxes that `rank` holds. Entries of which it holds nothing are left
/// out.
[[nodiscard]] std::vector<Entry> entries_held_by(std::span<const Entry> entries,
                                                 const Layout& layout, const KeyRanks& key_ranks,
                                                 int rank);

/// Gives the length of a chunk's record, from the positions of the entry and the chunk.
using RecordBytes = std::function<int64_t(size_t entry, uint32_t chunk)>;

/// The bytes that dcp.load asks for, over all ranks, to load `stored` into `layout`. For each of
/// its read items it reads a whole record.
[[nodiscard]] int64_t bytes_to_load(std::span<const Entry> stored, const Layout& layout,
                                    const KeyRanks& key_ranks, const RecordBytes& record_bytes);

}  // namespace shardkit
