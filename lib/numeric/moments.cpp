#include "lib/numeric/moments.hpp"

#include <algorithm>
#include <cmath>

namespace shardkit {

void Moments::add(std::span<const double> numbers) {
  // A running sum of squares would cancel badly, so the deviations get a second pass. The block is
  // in the cache, which makes that cheap.
  Moments block;
  double sum = 0;
  for (const double number : numbers) {
    if (!std::isfinite(number)) {
      int64_t& count = std::isnan(number) ? block.nans : block.infinities;
      ++count;
      continue;
    }
    block.zeros += number == 0 ? 1 : 0;
    block.min = std::min(block.min, number);
    block.max = std::max(block.max, number);
    sum += number;
  }
  block.finite = std::ssize(numbers) - block.nans - block.infinities;
  block.mean = block.finite > 0 ? sum / static_cast<double>(block.finite) : 0;
  for (const double number : numbers) {
    if (std::isfinite(number)) {
      block.squared_deviations += (number - block.mean) * (number - block.mean);
    }
  }
  merge(block);
}

void Moments::merge(const Moments& other) {
  nans += other.nans;
  infinities += other.infinities;
  if (other.finite == 0) return;
  const double share =
      static_cast<double>(other.finite) / static_cast<double>(finite + other.finite);
  const double shift = other.mean - mean;
  squared_deviations += other.squared_deviations +
                        (finite > 0 ? shift * shift * share * static_cast<double>(finite) : 0);
  mean += shift * share;
  finite += other.finite;
  zeros += other.zeros;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
}

double Moments::standard_deviation() const {
  return finite < 2 ? std::numeric_limits<double>::quiet_NaN()
                    : std::sqrt(squared_deviations / static_cast<double>(finite - 1));
}

}  // namespace shardkit
