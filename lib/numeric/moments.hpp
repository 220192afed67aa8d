#pragma once

#include <limits>
#include <span>

#include "lib/base/errors.hpp"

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
  /// With Bessel's correction, as torch.std; NaN for fewer than two numbers.
  [[nodiscard]] double standard_deviation() const;
};

}  // namespace shardkit
