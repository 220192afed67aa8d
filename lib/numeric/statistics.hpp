/// Statistics of a list of numbers, and the distances between two lists.
#pragma once

#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "lib/base/errors.hpp"
#include "lib/numeric/dtype.hpp"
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

  void add(std::span<const double> numbers);
  void merge(const Moments& other);

  /// The root of the sum of the squares.
  [[nodiscard]] double norm() const;
  /// Has Bessel's correction, as torch.std does. Returns NaN for fewer than two numbers.
  [[nodiscard]] double standard_deviation() const;
};

// The functions that take two lists require them to be equally long.

/// Adds up the squares of the elements. `scratch` is working memory, for types that must be decoded
/// first.
[[nodiscard]] double sum_of_squares(DType dtype, std::string_view elements,
                                    std::vector<double>& scratch);

/// Measures the change from `a` to `b`. The sums are not finite if any of the numbers is not.
[[nodiscard]] Change change_between(std::span<const double> a, std::span<const double> b);

struct Distances {
  std::int64_t differing = 0;
  /// The largest absolute and relative distances, or -1 if no number differs.
  double absolute = -1;
  double relative = -1;
};

/// Requires finite numbers. Fills `absolute` with |a - b| and `relative` with |a - b| / |b|, or
/// both with -1 where the numbers count as equal. Without a tolerance, 0 and -0 differ, by 0.
Distances measure_distances(std::span<const double> a, std::span<const double> b,
                            std::optional<Tolerance> tolerance, double* absolute, double* relative);

}  // namespace shardkit
