#include "lib/geometry/transpose.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "lib/base/bytes.hpp"
#include "lib/base/vectors.hpp"

namespace shardkit {
namespace {

/// Transposes squares whose rows fill a 16-byte vector, which every processor has.
template <class Element>
class SquareTurner {
 public:
  static constexpr size_t kSide = 16 / sizeof(Element);

  /// Interleaving the upper half of the rows with the lower half, once for each doubling of the
  /// side, brings every element to its transposed place.
  static void turn(Rows<const char> from, Rows<char> to) {
    std::array<Row, kSide> rows;
    for (size_t i = 0; i < kSide; ++i) rows[i] = load<Row>(from.first + i * from.step_bytes);
#pragma GCC unroll 4
    for (size_t reach = 1; reach < kSide; reach *= 2) {
      const std::array<Row, kSide> before = rows;
      for (size_t i = 0; i < kSide / 2; ++i) {
        rows[2 * i] = interleave<0>(before[i], before[i + kSide / 2], kEachElement);
        rows[2 * i + 1] = interleave<kSide / 2>(before[i], before[i + kSide / 2], kEachElement);
      }
    }
    for (size_t i = 0; i < kSide; ++i) store(to.first + i * to.step_bytes, rows[i]);
  }

 private:
  struct Row {
    Element elements [[gnu::vector_size(16)]];
  };
  static constexpr std::make_index_sequence<kSide> kEachElement{};

  /// a[kFirst], b[kFirst], a[kFirst + 1], b[kFirst + 1], and so on.
  template <size_t kFirst, size_t... kPlace>
  static Row interleave(Row a, Row b, std::index_sequence<kPlace...> /*places*/) {
    return {__builtin_shufflevector(a.elements, b.elements,
                                    (kFirst + kPlace / 2 + kPlace % 2 * kSide)...)};
  }
};

template <class Element>
void transpose_elements(Rows<const char> from, int64_t rows, int64_t columns, Rows<char> to) {
  constexpr auto kSide = static_cast<int64_t>(SquareTurner<Element>::kSide);
  const auto source_at = [&](int64_t row, int64_t column) {
    return from.first + row * from.step_bytes + column * sizeof(Element);
  };
  const auto target_at = [&](int64_t row, int64_t column) {
    return to.first + column * to.step_bytes + row * sizeof(Element);
  };
  const int64_t whole_rows = rows / kSide * kSide;
  const int64_t whole_columns = columns / kSide * kSide;
  // A strip of rows writes whole cache lines, and is so low that the lines it reads stay cached.
  constexpr auto kStripRows = static_cast<int64_t>(128 / sizeof(Element));
  for (int64_t top = 0; top < whole_rows; top += kStripRows) {
    const int64_t bottom = std::min(top + kStripRows, whole_rows);
    for (int64_t column = 0; column < whole_columns; column += kSide) {
      for (int64_t row = top; row < bottom; row += kSide) {
        SquareTurner<Element>::turn({source_at(row, column), from.step_bytes},
                                    {target_at(row, column), to.step_bytes});
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      store(target_at(row, column), load<Element>(source_at(row, column)));
    }
  }
}

}  // namespace

void transpose(Rows<const char> from, int64_t rows, int64_t columns, Rows<char> to,
               int64_t element_bytes) {
  switch (element_bytes) {
    case 1: return run_kernel<transpose_elements<std::uint8_t>>(from, rows, columns, to);
    case 2: return run_kernel<transpose_elements<std::uint16_t>>(from, rows, columns, to);
    case 4: return run_kernel<transpose_elements<std::uint32_t>>(from, rows, columns, to);
    default: return run_kernel<transpose_elements<std::uint64_t>>(from, rows, columns, to);
  }
}

}  // namespace shardkit
