#pragma once

#include <deque>
#include <optional>
#include <unordered_map>

#include "lib/base/crc.hpp"
#include "lib/geometry/box_index.hpp"
#include "lib/read/computed_reader.hpp"
#include "lib/read/open_tensor.hpp"
#include "lib/read/read_windows.hpp"

namespace shardkit {

/// Gathers any box of a tensor from its chunks, whatever their strides, flags and codecs, and
/// reports what it read to the Source. Each thread has its own reader.
///
/// A transposed chunk goes through a buffer: many runs are read as they are stored and then
/// transposed together, so that neither side touches a cache line for one element.
///
/// Damage throws DamagedError.
class BoxReader {
 public:
  explicit BoxReader(Source& source) : source_(source), records_(source), windows_(source) {}
  BoxReader(const BoxReader&) = delete;
  BoxReader& operator=(const BoxReader&) = delete;

  /// Announces that `box` will be read after the next read_ahead().
  void announce(const Entry& entry, BoxView box);

  /// Reads the small records and the small parts of shared ones that the announced boxes need, with
  /// one request for each run of neighbours.
  void read_ahead();

  /// The entry's chunks that hold a part of `box`. Quick when asked about one entry many times in a
  /// row.
  [[nodiscard]] std::vector<uint32_t> chunks_crossing(const Entry& entry, BoxView box);

  [[nodiscard]] RecordReader& records() { return records_; }

  /// The CRCs of bytes that read() has delivered. Clear them before their buffer is used again.
  [[nodiscard]] KnownCrcs& known_crcs() { return known_crcs_; }

  /// Fills `out` with the elements of `box`, row by row. The entry's chunks must tile the tensor.
  void read(const Entry& entry, BoxView box, char* out);

  /// Fills only the part of `box` that one stored copy of a chunk holds.
  void read(ChunkRef chunk, BoxView box, char* out);

  /// Checks and closes the records that are still open.
  void finish();

 private:
  struct Open {
    Open(RecordReader& reader, ChunkRef ref, int64_t memory_bytes)
        : chunk(ref), tensor(reader, ref, memory_bytes), charged_bytes(tensor.memory_bytes()) {}

    ChunkRef chunk;
    OpenTensor tensor;
    int64_t charged_bytes;
  };
  struct Gather;
  struct Run;
  struct FetchOptions {
    bool exact = false;     ///< No other read of the chunk touches these bytes.
    bool in_place = false;  ///< The bytes are read straight into the caller's buffer.
  };

  Open& open(ChunkRef chunk);
  Gather locate(ChunkRef chunk, Box part);
  void announce_part(ChunkRef chunk, BoxView box);
  void read_part(ChunkRef chunk, BoxView box, char* out, std::optional<Run>& run);
  void read_computed(ChunkRef chunk, const StridedCopy& copy, char* out);
  void read_input(const Entry& input, const Grid& wanted, char* out);
  void deliver(Gather& job, char* to, std::optional<Run>& run);
  void finish_run(std::optional<Run>& run);
  void gather(Gather& job, int64_t from_element, char* to);
  [[nodiscard]] bool reads_through_gaps(const Gather& job, int64_t span) const;
  void gather_and_transpose(Gather& job, int64_t from_element, char* to);
  void fetch(Gather& job, int64_t from_element, std::span<char> into, FetchOptions options);
  void note_bytes(uint32_t record, const OpenTensor& tensor, int64_t offset, std::string_view bytes,
                  KnownCrcs* known);

  Source& source_;
  RecordReader records_;
  std::vector<uint32_t> small_records_;
  std::vector<uint32_t> unopened_records_;  ///< The larger ones, whose headers are read ahead.
  ReadWindows windows_;
  KnownCrcs known_crcs_;
  Buffer strided_;          ///< Holds a range of a record with its gaps.
  Buffer in_stored_order_;  ///< Holds the runs of a transposed part, end to end.
  const Entry* indexed_entry_ = nullptr;
  std::optional<BoxIndex> index_;
  std::unordered_map<uint32_t, Open> open_;
  int64_t open_bytes_ = 0;

  std::deque<ComputedReader> computed_readers_;  ///< One for each level of nesting.
  size_t computing_ = 0;                         ///< How many computed readers are at work.
  /// The indexes of the inputs that have been read since `indexed_entry_` last changed.
  std::unordered_map<const Entry*, BoxIndex> input_indexes_;
};

}  // namespace shardkit
