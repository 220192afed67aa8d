#pragma once

#include "lib/read/record_reader.hpp"
#include "lib/read/view_pieces.hpp"

namespace shardkit {

/// One thread's buffers for making parts of computed records. There are two, of a band each.
/// An input that is computed too needs another reader, since these are then in use.
class ComputedReader {
 public:
  using ReadEntry = std::function<void(const Entry& input, const Grid& wanted, char* out)>;

  /// `records` must outlive this.
  ComputedReader(RecordReader& records, ReadEntry read_entry)
      : records_(records), read_entry_(std::move(read_entry)) {}

  /// Carries out `copy` from the chunk's record into `out`, with the signs of the chunk's view.
  void read(ChunkRef chunk, const StridedCopy& copy, char* out);

 private:
  [[nodiscard]] int64_t buffer_bytes() const { return records_.source().budget().band_bytes; }
  [[nodiscard]] int64_t most_scratch_for(int64_t wanted_bytes) const;
  [[nodiscard]] bool is_worth_making(uint32_t record, const ViewPiece& piece,
                                     int64_t most_scratch) const;
  void make(ChunkRef chunk, const ViewPiece& piece, char* out);

  RecordReader& records_;
  ReadEntry read_entry_;
  Buffer staged_;
  Buffer scratch_;
  uint32_t latest_record_ = kNone;
  Shape stored_strides_;  ///< Of the latest record.
};

}  // namespace shardkit
