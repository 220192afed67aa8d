#include "lib/geometry/strided.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <utility>

#include "lib/base/bytes.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/vectors.hpp"

namespace shardkit {
namespace {

/// Rows of elements that lie end to end.
template <class Byte>
struct Rows {
  Byte* first = nullptr;
  std::int64_t step_bytes = 0;
};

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
  // Rows that lie a multiple of a large power of two apart compete for few places in the cache.
  const int64_t strip_bytes = from.step_bytes % 256 == 0 ? 128 : 512;
  const int64_t strip_rows = strip_bytes / static_cast<int64_t>(sizeof(Element));
  for (int64_t top = 0; top < whole_rows; top += strip_rows) {
    const int64_t bottom = std::min(top + strip_rows, whole_rows);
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

/// Makes each of the `columns` of `from` a row of `to`. The elements have 1, 2, 4 or 8 bytes.
void transpose(Rows<const char> from, int64_t rows, int64_t columns, Rows<char> to,
               int64_t element_bytes) {
  switch (element_bytes) {
    case 1: return run_kernel<transpose_elements<std::uint8_t>>(from, rows, columns, to);
    case 2: return run_kernel<transpose_elements<std::uint16_t>>(from, rows, columns, to);
    case 4: return run_kernel<transpose_elements<std::uint32_t>>(from, rows, columns, to);
    default: return run_kernel<transpose_elements<std::uint64_t>>(from, rows, columns, to);
  }
}

struct CopyAxis {
  int64_t count;
  int64_t to_step;
  int64_t from_step;

  [[nodiscard]] bool is_continued_by(const CopyAxis& outer) const {
    return outer.to_step == count * to_step && outer.from_step == count * from_step;
  }
};

/// Copies `outer` x `inner` runs. A constant `kRunBytes` turns each memcpy into a single move; 0
/// means that only `run_bytes` tells the length.
template <int64_t kRunBytes>
void copy_plane(char* to, const char* from, CopyAxis outer, CopyAxis inner, int64_t run_bytes) {
  // In a transposition, short blocks keep the cache lines of both sides alive until they are used.
  constexpr int64_t kBlockRuns = 32;
  const int64_t block = outer.count > 1 ? kBlockRuns : inner.count;
  for (int64_t first = 0; first < inner.count; first += block) {
    const int64_t last = std::min(first + block, inner.count);
    for (int64_t i = 0; i < outer.count; ++i) {
      for (int64_t j = first; j < last; ++j) {
        std::memcpy(to + i * outer.to_step + j * inner.to_step,
                    from + i * outer.from_step + j * inner.from_step,
                    kRunBytes > 0 ? kRunBytes : run_bytes);
      }
    }
  }
}

/// `axes` lists at least two, innermost first.
void copy_axes(char* to, const char* from, std::span<const CopyAxis> axes, int64_t run_bytes) {
  if (axes.size() > 2) {
    const CopyAxis last = axes.back();
    for (int64_t i = 0; i < last.count; ++i) {
      copy_axes(to + i * last.to_step, from + i * last.from_step, axes.first(axes.size() - 1),
                run_bytes);
    }
    return;
  }
  const CopyAxis& inner = axes[0];
  const CopyAxis& outer = axes[1];
  if (inner.to_step == run_bytes && outer.from_step == run_bytes && run_bytes <= 8 &&
      std::has_single_bit(static_cast<size_t>(run_bytes))) {
    return transpose({from, inner.from_step}, inner.count, outer.count, {to, outer.to_step},
                     run_bytes);
  }
  switch (run_bytes) {
    case 1: return copy_plane<1>(to, from, outer, inner, run_bytes);
    case 2: return copy_plane<2>(to, from, outer, inner, run_bytes);
    case 4: return copy_plane<4>(to, from, outer, inner, run_bytes);
    case 8: return copy_plane<8>(to, from, outer, inner, run_bytes);
    case 16: return copy_plane<16>(to, from, outer, inner, run_bytes);
    default: return copy_plane<0>(to, from, outer, inner, run_bytes);
  }
}

}  // namespace

std::optional<int64_t> strided_span(Dims sizes, Dims strides) {
  int64_t span = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    int64_t reach = 0;
    if (strides[dim] < 0 || __builtin_mul_overflow(sizes[dim] - 1, strides[dim], &reach) ||
        __builtin_add_overflow(span, reach, &span)) {
      return std::nullopt;
    }
  }
  return span;
}

bool is_row_major(Dims sizes, Dims strides) {
  int64_t expected = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] != 1 && strides[dim] != expected) return false;
    expected *= sizes[dim];
  }
  return true;
}

bool is_dense(Dims sizes, Dims strides) {
  if (is_row_major(sizes, strides)) return true;
  int64_t expected = 1;
  for (const size_t dim : dims_by_stride(strides)) {
    if (sizes[dim] != 1 && strides[dim] != expected) return false;
    expected *= sizes[dim];
  }
  return true;
}

bool is_transposed(Dims shape, Dims strides) {
  if (strides.size() != shape.size()) return false;
  int64_t inner_stride = 0;
  for (int64_t dim = std::ssize(shape) - 1; dim >= 0; --dim) {
    if (shape[dim] == 1 || strides[dim] == 0) continue;
    if (strides[dim] < inner_stride) return true;
    inner_stride = strides[dim];
  }
  return false;
}

Shape dense_strides_like(Dims sizes, Dims strides) {
  Shape dense(sizes.size());
  int64_t next = 1;
  for (const size_t dim : dims_by_stride(strides)) {
    dense[dim] = next;
    next *= sizes[dim];
  }
  return dense;
}

int64_t count_gaps(Dims sizes, Dims strides) {
  int64_t run = 1;
  for (const size_t dim : dims_by_stride(strides)) {
    if (strides[dim] == run) run *= sizes[dim];
  }
  return volume(sizes) / run - 1;
}

std::vector<size_t> dims_by_stride(Dims strides) {
  std::vector<size_t> dims(strides.size());
  std::iota(dims.rbegin(), dims.rend(), 0);
  std::stable_sort(dims.begin(), dims.end(),
                   [&](size_t a, size_t b) { return strides[a] < strides[b]; });
  return dims;
}

void copy_strided(char* to, Dims to_strides, const char* from, Dims from_strides, Dims sizes,
                  int64_t element_bytes) {
  std::array<CopyAxis, limits::kDims + 2> axes;
  size_t count = 0;
  int64_t run_bytes = element_bytes;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] == 1) continue;
    const CopyAxis axis{sizes[dim], to_strides[dim] * element_bytes,
                        from_strides[dim] * element_bytes};
    if (count == 0 && axis.to_step == run_bytes && axis.from_step == run_bytes) {
      run_bytes *= axis.count;
    } else if (count > 0 && axes[count - 1].is_continued_by(axis)) {
      axes[count - 1].count *= axis.count;
    } else {
      axes[count] = axis;
      ++count;
    }
  }
  // copy_axes() needs two axes, so add some of a single step.
  for (; count < 2; ++count) axes[count] = {.count = 1, .to_step = 0, .from_step = 0};
  // The innermost plane gets the axis that is contiguous in the source, wherever the target has it.
  auto* const end = axes.begin() + count;
  auto* const along_source = std::find_if(
      axes.begin() + 1, end, [&](const CopyAxis& axis) { return axis.from_step == run_bytes; });
  if (along_source != end) std::rotate(axes.begin() + 1, along_source, along_source + 1);
  copy_axes(to, from, {axes.data(), count}, run_bytes);
}

}  // namespace shardkit
