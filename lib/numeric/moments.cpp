#include "lib/numeric/moments.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "lib/base/vectors.hpp"
#include "lib/numeric/lanes.hpp"

namespace shardkit {

namespace {

/// Its mean is not finite if any of the numbers is not, and the rest then means nothing.
Moments moments_of_finite(const double* numbers, size_t count) {
  Moments moments{.finite = static_cast<int64_t>(count)};
  Lanes sums{};
  Lanes least = lanes_of(moments.min);
  Lanes most = lanes_of(moments.max);
  for_each_in_lanes(count, [&](size_t i, size_t lane) {
    sums[lane] += numbers[i];
    least[lane] = lesser(least[lane], numbers[i]);
    most[lane] = greater(most[lane], numbers[i]);
  });
  int64_t zeros = 0;
  for (size_t i = 0; i < count; ++i) zeros += numbers[i] == 0 ? 1 : 0;
  const double mean = count > 0 ? sum_of(sums) / static_cast<double>(count) : 0;

  // A running sum of squares would cancel badly, so the deviations get a second pass. The block is
  // in the cache, which makes that cheap.
  Lanes squares{};
  for_each_in_lanes(count, [&](size_t i, size_t lane) {
    squares[lane] += (numbers[i] - mean) * (numbers[i] - mean);
  });
  moments.zeros = zeros;
  moments.min = join_lanes(least, lesser);
  moments.max = join_lanes(most, greater);
  moments.mean = mean;
  moments.squared_deviations = sum_of(squares);
  return moments;
}

}  // namespace

void Moments::add(std::span<const double> numbers) {
  Moments block = run_kernel<moments_of_finite>(numbers.data(), numbers.size());
  if (!std::isfinite(block.mean)) {
    std::vector<double> kept;
    std::ranges::copy_if(numbers, std::back_inserter(kept),
                         [](double x) { return std::isfinite(x); });
    block = run_kernel<moments_of_finite>(kept.data(), kept.size());
    block.nans = std::ranges::count_if(numbers, [](double x) { return std::isnan(x); });
    block.infinities = std::ssize(numbers) - block.finite - block.nans;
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

double Moments::norm() const {
  return std::hypot(std::sqrt(squared_deviations), mean * std::sqrt(static_cast<double>(finite)));
}

double Moments::standard_deviation() const {
  return finite < 2 ? std::numeric_limits<double>::quiet_NaN()
                    : std::sqrt(squared_deviations / static_cast<double>(finite - 1));
}

}  // namespace shardkit
