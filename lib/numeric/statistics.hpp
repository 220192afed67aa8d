/// Statistics of a list of numbers, and of the change between two lists.
#pragma once

#include <limits>

#include "lib/numeric/number_block.hpp"
#include "shardkit/compare.hpp"

namespace shardkit {

/// Running statistics of some numbers. NaN and infinity are counted, and enter nothing else.
struct Moments {
  int64_t finite = 0;
  int64_t nans = 0;
  int64_t infinities = 0;
  int64_t zeros = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  double mean = 0;
  double squared_deviations = 0;

  void add(const NumberBlock& numbers);
  void merge(const Moments& other);

  /// The root of the sum of the squares.
  [[nodiscard]] double norm() const;
  /// Has Bessel's correction, as torch.std does. Returns NaN for fewer than two numbers.
  [[nodiscard]] double standard_deviation() const;
};

[[nodiscard]] double sum_of_squares(const NumberBlock& numbers);

/// Measures the change from `a` to `b`, which are equally long and of one type. The sums are not
/// finite if any of the numbers is not.
[[nodiscard]] Change change_between(const NumberBlock& a, const NumberBlock& b);

}  // namespace shardkit
