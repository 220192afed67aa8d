/// Which numbers of two lists differ, and which differ the most.
#pragma once

#include <optional>
#include <vector>

#include "lib/numeric/number_block.hpp"
#include "shardkit/compare.hpp"

namespace shardkit {

struct WorstElement {
  double error = -1;     ///< Below any real error, until an element differs.
  int64_t position = 0;  ///< The element's row-major position.

  /// Keeps the larger error. The earlier position wins a tie, so the order of the calls does not
  /// matter.
  void consider(const WorstElement& other) {
    if (other.error > error || (other.error == error && other.position < position)) *this = other;
  }
};

struct Distances {
  int64_t differing = 0;
  WorstElement absolute;  ///< By |a - b|.
  WorstElement relative;  ///< By |a - b| / |b|.

  /// Considers an element that differs by `distance`, and has `size` in B.
  void consider(double distance, double size, int64_t position) {
    absolute.consider({distance, position});
    relative.consider({distance == 0 ? 0 : distance / size, position});
  }
};

/// A mark for each position at which two lists differ.
class DifferenceMarks {
 public:
  using Word = uint32_t;
  static constexpr int64_t kWordMarks = 32;

  /// Makes room for `count` positions, none of them marked.
  void reset(int64_t count) { words_.assign((count + kWordMarks - 1) / kWordMarks, 0); }

  void mark(int64_t position) { *word_of(position) |= Word{1} << (position % kWordMarks); }
  [[nodiscard]] Word* word_of(int64_t position) { return &words_[position / kWordMarks]; }

  [[nodiscard]] bool has_any(int64_t first, int64_t count) const;

 private:
  std::vector<Word> words_;
};

/// Adds the differences between `a` and `b` to `found` and `marks`. The blocks are equally long and
/// of one type, and hold only finite numbers. They start at `first_position`, which is a multiple
/// of kWordMarks and lies past all that `found` has seen. Without a tolerance, 0 and -0 differ, by
/// 0.
void measure_distances(const NumberBlock& a, const NumberBlock& b,
                       std::optional<Tolerance> tolerance, int64_t first_position, Distances& found,
                       DifferenceMarks& marks);

}  // namespace shardkit
