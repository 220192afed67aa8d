/// A block of numbers in the form that the kernels of statistics take.
#pragma once

#include <string_view>
#include <vector>

#include "lib/base/bytes.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit {

/// Numbers of one type that lie end to end, and need not be aligned.
template <class Number>
struct NumberSpan {
  std::string_view bytes;

  [[nodiscard]] size_t size() const { return bytes.size() / sizeof(Number); }
  Number operator[](size_t i) const { return load<Number>(bytes.data() + i * sizeof(Number)); }
};

/// The numbers of some elements, as decode_numbers() gives them. They are kept as floats where that
/// loses nothing, since a vector holds twice as many of those.
class NumberBlock {
 public:
  /// Whether decode() can keep the numbers of `dtype` as floats.
  [[nodiscard]] static bool fits_floats(DType dtype);

  /// Replaces the numbers. They may be a view of `elements`, which must then outlast their use.
  void decode(DType dtype, std::string_view elements, bool needs_doubles = false);

  /// Calls `use` with a NumberSpan of floats or of doubles.
  template <class Use>
  auto visit(const Use& use) const {
    return has_floats_ ? use(NumberSpan<float>{bytes_}) : use(NumberSpan<double>{bytes_});
  }

  /// Calls `use` with a NumberSpan of each block. Both must have floats, or both doubles.
  template <class Use>
  auto visit_with(const NumberBlock& other, const Use& use) const {
    return visit([&](auto numbers) { return use(numbers, decltype(numbers){other.bytes_}); });
  }

  [[nodiscard]] size_t size() const {
    return visit([](auto numbers) { return numbers.size(); });
  }

  double operator[](size_t i) const {
    return visit([&](auto numbers) -> double { return numbers[i]; });
  }

 private:
  std::string_view bytes_;
  bool has_floats_ = false;
  Buffer floats_;
  std::vector<double> doubles_;
};

}  // namespace shardkit
