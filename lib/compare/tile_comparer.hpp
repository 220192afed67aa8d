#pragma once

#include <optional>
#include <vector>

#include "lib/compare/comparison.hpp"
#include "lib/read/box_reader.hpp"
#include "lib/read/walk.hpp"

namespace shardkit {

/// One thread's comparison of A's tiles with the same boxes of B.
class TileComparer {
 public:
  TileComparer(Source& b, std::optional<Tolerance> tolerance)
      : b_(b), reader_(b), tolerance_(tolerance) {}

  /// Adds to `changed` the chunks of B in which something differs.
  ValueErrors compare(const EntryPair& pair, const Tile& tile, std::vector<uint32_t>& changed);

  void finish_task();

 private:
  /// `elements` counts elements of the tile, not bytes.
  void compare_block(const EntryPair& pair, const Tile& tile, const char* other, ByteRange elements,
                     ValueErrors& errors);

  /// |a - b| and |b| of one element, counting only B's finite numbers in the latter.
  [[nodiscard]] std::pair<double, double> measure(int64_t element, int components) const;

  Source& b_;
  BoxReader reader_;
  std::optional<Tolerance> tolerance_;
  Buffer buffer_;
  std::vector<double> a_numbers_;
  std::vector<double> b_numbers_;
};

}  // namespace shardkit
