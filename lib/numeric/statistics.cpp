#include "lib/numeric/statistics.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "lib/base/bytes.hpp"
#include "lib/base/vectors.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/numeric/float_formats.hpp"

namespace shardkit {
namespace {

/// The mean of the result is not finite if any of the numbers is not, and the rest then means
/// nothing.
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

template <class Format>
double add_up_squares(std::string_view elements) {
  using Bits = typename Format::Bits;
  Lanes squares{};
  for_each_in_lanes(elements.size() / sizeof(Bits), [&](size_t i, size_t lane) {
    const double number = Format::value(load<Bits>(elements.data() + i * sizeof(Bits)));
    squares[lane] += number * number;
  });
  return sum_of(squares);
}

Change add_up_change(const double* a, const double* b, size_t count) {
  Lanes a_squares{};
  Lanes b_squares{};
  Lanes difference_squares{};
  Lanes products{};
  for_each_in_lanes(count, [&](size_t i, size_t lane) {
    a_squares[lane] += a[i] * a[i];
    b_squares[lane] += b[i] * b[i];
    difference_squares[lane] += (b[i] - a[i]) * (b[i] - a[i]);
    products[lane] += a[i] * b[i];
  });
  return {sum_of(a_squares), sum_of(b_squares), sum_of(difference_squares), sum_of(products)};
}

/// `condition ? yes : no` by masks; the compiler will not vectorise a choice between float results.
double choose(bool condition, double yes, double no) {
  const std::uint64_t mask = 0 - static_cast<std::uint64_t>(condition);
  return std::bit_cast<double>((std::bit_cast<std::uint64_t>(yes) & mask) |
                               (std::bit_cast<std::uint64_t>(no) & ~mask));
}

template <bool kIsExact>
Distances fill_distances(const double* __restrict a, const double* __restrict b, size_t count,
                         Tolerance tolerance, double* __restrict absolute,
                         double* __restrict relative) {
  std::int64_t differing = 0;
  for (size_t i = 0; i < count; ++i) {
    const double distance = std::abs(a[i] - b[i]);
    const double size = std::abs(b[i]);
    const bool is_equal =
        kIsExact
            ? std::bit_cast<std::int64_t>(a[i]) == std::bit_cast<std::int64_t>(b[i])
            : distance <= choose(distance == 0, 0, tolerance.absolute + tolerance.relative * size);
    differing += is_equal ? 0 : 1;
    absolute[i] = choose(is_equal, -1, distance);
    relative[i] = choose(is_equal, -1, choose(distance == 0, 0, distance / size));
  }
  Lanes most_absolute = lanes_of(-1);
  Lanes most_relative = lanes_of(-1);
  for_each_in_lanes(count, [&](size_t i, size_t lane) {
    most_absolute[lane] = greater(most_absolute[lane], absolute[i]);
    most_relative[lane] = greater(most_relative[lane], relative[i]);
  });
  return {differing, join_lanes(most_absolute, greater), join_lanes(most_relative, greater)};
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

double sum_of_squares(DType dtype, std::string_view elements, std::vector<double>& scratch) {
  if (is_castable(dtype)) {
    return with_float_format(
        dtype, [&](auto format) { return run_kernel<add_up_squares<decltype(format)>>(elements); });
  }
  decode_numbers(dtype, elements, scratch);
  return run_kernel<add_up_squares<Float64>>(std::string_view(
      reinterpret_cast<const char*>(scratch.data()), scratch.size() * sizeof(double)));
}

Change change_between(std::span<const double> a, std::span<const double> b) {
  return run_kernel<add_up_change>(a.data(), b.data(), a.size());
}

Distances measure_distances(std::span<const double> a, std::span<const double> b,
                            std::optional<Tolerance> tolerance, double* absolute,
                            double* relative) {
  if (!tolerance) {
    return run_kernel<fill_distances<true>>(a.data(), b.data(), a.size(), Tolerance(), absolute,
                                            relative);
  }
  return run_kernel<fill_distances<false>>(a.data(), b.data(), a.size(), *tolerance, absolute,
                                           relative);
}

}  // namespace shardkit
