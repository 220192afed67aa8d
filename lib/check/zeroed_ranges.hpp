/// Finding the zeros that a file system or a broken copy left in a chunk that has no CRC.
///
/// A model's own zeros begin and end with its rows, or are all over a sparse matrix. Lost data
/// begins and ends with the file's pages, or reaches the end of the file.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Where a chunk lies, row by row, in a file that has no CRC for it.
struct UncheckedChunk {
  ByteRange in_file;
  int64_t row_bytes = 0;
  int64_t element_bytes = 0;
  bool ends_file = false;

  /// Returns nothing unless the chunk is stored like that, and consists of its tensor's whole rows.
  [[nodiscard]] static std::optional<UncheckedChunk> of(const StateDict& state_dict,
                                                        ChunkRef chunk);
};

/// Zero bytes that look like lost data.
struct ZeroedRange {
  ByteRange in_file;
  /// True if the range is also just what padding or unused rows would leave.
  bool may_be_unused_rows = false;
};

/// The runs of zero bytes in one chunk. They do not depend on how the chunk is cut into stretches,
/// nor on the order in which those are added.
struct ZeroRuns {
  /// The runs of one shape: those of whole rows, or those that begin or end within a row.
  struct Tally {
    std::optional<ZeroedRange> first_lost;  ///< The first run that looks like lost data.
    bool has_other_runs = false;

    void merge(const Tally& other);
  };

  /// Adds the stretch of `bytes` that lies at `offset` in the chunk's file.
  void add(const UncheckedChunk& chunk, int64_t offset, std::string_view bytes);
  void merge(const ZeroRuns& other);
  [[nodiscard]] bool empty() const;

  /// The first range of the file that looks lost, once every stretch has been added.
  [[nodiscard]] std::optional<ZeroedRange> find_lost_range(const UncheckedChunk& chunk) &&;

  /// The fields that gather() sends.
  friend auto wire_fields(ZeroRuns& runs) {
    return std::tie(runs.of_whole_rows_, runs.within_rows_, runs.open_);
  }

 private:
  void judge(const UncheckedChunk& chunk, ByteRange run);

  Tally of_whole_rows_;
  Tally within_rows_;
  std::vector<ByteRange> open_;  ///< Runs at an end of their stretch, which the next may continue.
};

}  // namespace shardkit
