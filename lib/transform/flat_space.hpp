#pragma once

#include <vector>

#include "lib/state_dict/builder.hpp"

namespace shardkit {

/// A stored 1-D array into which tensors were flattened end to end, as sharded optimizers do.
/// It turns a range of that array back into chunks of a tensor, without moving any data.
class FlatSpace {
 public:
  /// Adds a segment of the array. `chunk` has a view of one dim, and holds `length` elements from
  /// `begin` on.
  void add(int64_t begin, int64_t length, Chunk chunk);

  /// Adds a segment after the last one.
  void append(int64_t length, Chunk chunk) { add(size_, length, chunk); }

  [[nodiscard]] int64_t size() const { return size_; }

  /// Where one tensor, or a part of it, lies in the array.
  struct Stretch {
    int64_t flat_begin = 0;
    int64_t tensor_begin = 0;  ///< The stretch's first element, in the tensor's memory order.
    int64_t length = 0;
    /// The tensor's dims from the outermost in memory to the innermost; empty for row-major.
    std::vector<size_t> memory_order;
  };

  /// Adds to the entry the chunks that hold `stretch`.
  void carve(StateDictBuilder& builder, size_t entry, const Stretch& stretch) const;

 private:
  struct Segment {
    int64_t begin = 0;
    int64_t length = 0;
    Chunk chunk;
  };

  std::vector<Segment> segments_;
  int64_t size_ = 0;
};

}  // namespace shardkit
