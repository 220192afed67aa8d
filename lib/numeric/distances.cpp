#include "lib/numeric/distances.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "lib/base/vectors.hpp"

namespace shardkit {
namespace {

using MarkWord = DifferenceMarks::Word;
constexpr size_t kWordMarks = DifferenceMarks::kWordMarks;

/// Each bit of a word by itself, since not every vector unit can shift its lanes by different
/// counts.
constexpr auto kMarkBits = [] {
  std::array<MarkWord, kWordMarks> bits{};
  for (size_t i = 0; i < bits.size(); ++i) bits[i] = MarkWord{1} << i;
  return bits;
}();

MarkWord mark_if(bool condition, size_t place) {
  return kMarkBits[place] & (0U - static_cast<MarkWord>(condition));
}

struct HaveOtherBits {
  template <class Number>
  bool operator()(Number a, Number b) const {
    using Bits = std::conditional_t<sizeof(Number) == sizeof(float), uint32_t, std::uint64_t>;
    return std::bit_cast<Bits>(a) != std::bit_cast<Bits>(b);
  }
};

struct ExceedTolerance {
  Tolerance tolerance;

  bool operator()(double a, double b) const {
    const double distance = std::abs(a - b);
    const bool is_within = distance <= tolerance.absolute + tolerance.relative * std::abs(b);
    // An infinite relative tolerance makes the limit of a zero a NaN.
    return static_cast<bool>(int{distance != 0} & int{!is_within});
  }
};

/// Tells without a division, and in the numbers' own precision, that a pair cannot beat the worst
/// so far. Rounding keeps the order of numbers, so no pair that does beat them is passed over.
template <class Number>
class WorstSieve {
 public:
  explicit WorstSieve(const Distances& found)
      : absolute_(at_most(found.absolute.error)), relative_(at_most(found.relative.error)) {}

  [[nodiscard]] bool may_be_worst(Number a, Number b) const {
    return std::abs(a - b) >= lesser(absolute_, relative_ * std::abs(b));
  }

 private:
  using Limits = std::numeric_limits<Number>;

  static Number at_most(double error) {
    if (std::isinf(error)) return Limits::infinity();
    return static_cast<Number>(std::min<double>(error * (1 - Limits::epsilon()), Limits::max()));
  }

  Number absolute_;
  Number relative_;
};

template <class Number, class Differ>
Distances sift_distances(NumberSpan<Number> a, NumberSpan<Number> b, Differ differ,
                         int64_t first_position, Distances found, MarkWord* marks) {
  WorstSieve<Number> sieve(found);
  const auto sift_word = [&](size_t first, size_t count) {
    MarkWord differing = 0;
    MarkWord suspects = 0;
#pragma GCC unroll 4
    for (size_t i = 0; i < count; ++i) {
      differing |= mark_if(differ(a[first + i], b[first + i]), i);
      suspects |= mark_if(sieve.may_be_worst(a[first + i], b[first + i]), i);
    }
    marks[first / kWordMarks] = differing;
    found.differing += std::popcount(differing);
    suspects &= differing;
    if (suspects == 0) return;
    for (; suspects != 0; suspects &= suspects - 1) {
      const size_t i = first + std::countr_zero(suspects);
      const double of_b = b[i];
      found.consider(std::abs(a[i] - of_b), std::abs(of_b),
                     first_position + static_cast<int64_t>(i));
    }
    sieve = WorstSieve<Number>(found);
  };
  size_t first = 0;
  for (; first + kWordMarks <= a.size(); first += kWordMarks) sift_word(first, kWordMarks);
  if (first < a.size()) sift_word(first, a.size() - first);
  return found;
}

}  // namespace

bool DifferenceMarks::has_any(int64_t first, int64_t count) const {
  for (const int64_t end = first + count; first < end;) {
    const int64_t place = first % kWordMarks;
    const Word ahead = words_[first / kWordMarks] >> place;
    if (ahead != 0) return first + std::countr_zero(ahead) < end;
    first += kWordMarks - place;
  }
  return false;
}

void measure_distances(const NumberBlock& a, const NumberBlock& b,
                       std::optional<Tolerance> tolerance, int64_t first_position, Distances& found,
                       DifferenceMarks& marks) {
  found = a.visit_with(b, [&]<class Number>(NumberSpan<Number> of_a, NumberSpan<Number> of_b) {
    const auto sift = [&](auto differ) {
      return run_kernel<sift_distances<Number, decltype(differ)>>(
          of_a, of_b, differ, first_position, found, marks.word_of(first_position));
    };
    return tolerance ? sift(ExceedTolerance{*tolerance}) : sift(HaveOtherBits{});
  });
}

}  // namespace shardkit
