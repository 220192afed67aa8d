#pragma once

#include <optional>
#include <vector>

#include "lib/compare/comparison.hpp"
#include "lib/layout/mesh.hpp"
#include "lib/numeric/distances.hpp"
#include "lib/read/box_reader.hpp"
#include "lib/read/walk.hpp"

namespace shardkit {

struct ValueErrors : Distances {
  Change change;
  NonFiniteCount in_a;
  NonFiniteCount in_b;

  /// Adds `other`. The order of the calls decides how the sums are rounded.
  void merge(const ValueErrors& other);
};

/// One thread's comparison of A's tiles with the same boxes of B.
class TileComparer {
 public:
  TileComparer(Source& b, std::optional<Tolerance> tolerance)
      : b_(b), reader_(b), tolerance_(tolerance) {}

  /// Reads ahead what B has of the next tiles, whose items are positions in `pairs`.
  void read_ahead(std::span<const EntryPair> pairs, std::span<const Region> tiles);

  /// Adds to `changed` the chunks of B in which something differs.
  ValueErrors compare(const EntryPair& pair, const Tile& tile, std::vector<uint32_t>& changed);

  void finish_task();

 private:
  /// Some of a tile's elements, few enough to be decoded at once.
  struct Block {
    DType a_dtype;
    DType b_dtype;
    std::string_view a;
    std::string_view b;
    Interval elements;  ///< Where the block lies in the tile.
  };

  void compare_block(const Block& block, ValueErrors& errors);
  // These work on the numbers that compare_block() has decoded.
  void compare_one_by_one(const Block& block, ValueErrors& errors);
  void add_up_one_by_one(ValueErrors& errors) const;

  [[nodiscard]] bool differs_within(BoxView part, BoxView tile) const;

  struct Measure {
    double distance = 0;  ///< |a - b|
    double size = 0;      ///< |b|, counting only its finite numbers.
  };

  /// Measures one element of the block that was decoded last.
  [[nodiscard]] Measure measure(int64_t element, int components) const;

  Source& b_;
  BoxReader reader_;
  std::optional<Tolerance> tolerance_;
  Buffer buffer_;
  NumberBlock a_numbers_;
  NumberBlock b_numbers_;
  DifferenceMarks marks_;  ///< The elements of the latest tile that differ.
};

}  // namespace shardkit
