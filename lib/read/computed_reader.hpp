/// Reading chunks that view a computed record.
///
/// A Computation fills a Grid, which is a box with steps, so a view of every second row reads only
/// those rows. A view is therefore cut into patches that each lie on a grid and fit a buffer.
#pragma once

#include <functional>

#include "lib/geometry/box.hpp"
#include "lib/read/record_reader.hpp"

namespace shardkit {

/// Elements on their way from one place to another. All numbers count elements.
struct StridedCopy {
  Shape sizes;
  int64_t from_offset = 0;
  Shape from_strides;
  int64_t to_offset = 0;
  Shape to_strides;
};

/// A part of a strided view that lies on one grid of its tensor.
struct ViewPatch {
  /// The copy counts from the start of the tensor, and has no dim of size 1.
  StridedCopy copy;
  /// Holds all that the patch copies, and starts with its first element.
  Grid grid;
  /// What stands for `copy.from_strides` in a buffer that holds just the grid.
  Shape strides_in_grid;
};

/// Visits patches that together make up `whole`, which is not empty and lies within a row-major
/// tensor of `shape`. If `take` refuses a patch, it is halved where its elements lie furthest apart
/// by `stored_strides`, which are those of the tensor's dims. `take` must accept a single element.
void for_each_view_patch(const StridedCopy& whole, Dims shape, Dims stored_strides,
                         const std::function<bool(const ViewPatch&)>& take);

/// How far apart two elements lie by `stored_strides` if they are `stride` apart in a row-major
/// tensor of `shape`. It serves only to put dims in order, so it stops short of overflowing.
[[nodiscard]] int64_t stored_distance(int64_t stride, Dims shape, Dims stored_strides);

/// One thread's buffers for making parts of computed records. There are two, of a band each.
/// An input that is computed too needs another reader, since these are then in use.
class ComputedReader {
 public:
  using ReadEntry = std::function<void(const Entry& input, const Grid& wanted, char* out)>;

  /// `records` must outlive the reader.
  ComputedReader(RecordReader& records, ReadEntry read_entry)
      : records_(records), read_entry_(std::move(read_entry)) {}

  /// Carries out `copy` from the chunk's record into `out`, with the signs of the chunk's view.
  void read(ChunkRef chunk, const StridedCopy& copy, char* out);

 private:
  [[nodiscard]] int64_t buffer_bytes() const { return records_.source().budget().band_bytes; }
  [[nodiscard]] int64_t most_scratch_for(int64_t wanted_bytes) const;
  [[nodiscard]] bool is_worth_making(uint32_t record, const ViewPatch& patch,
                                     int64_t most_scratch) const;
  void make(ChunkRef chunk, const ViewPatch& patch, char* out);

  RecordReader& records_;
  ReadEntry read_entry_;
  Buffer staged_;
  Buffer scratch_;
  uint32_t latest_record_ = kNone;
  Shape stored_strides_;  ///< The stored strides of the latest record.
};

}  // namespace shardkit
