#include "lib/numeric/statistics.hpp"

#include <algorithm>
#include <cmath>

#include "lib/base/vectors.hpp"

namespace shardkit {
namespace {

/// The mean of the result is not finite if any of the numbers is not, and the rest then means
/// nothing.
template <class Number>
Moments moments_of_finite(NumberSpan<Number> numbers) {
  const size_t count = numbers.size();
  constexpr Number kInfinity = std::numeric_limits<Number>::infinity();
  Lanes<double> sums{};
  Lanes<Number> least = lanes_of(kInfinity);
  Lanes<int> zeros{};
  for_each_in_lanes(count, [&](size_t i, size_t lane) {
    sums[lane] += numbers[i];
    least[lane] = lesser(least[lane], numbers[i]);
    zeros[lane] += numbers[i] == 0 ? 1 : 0;
  });
  const double mean = count > 0 ? sum_of(sums) / static_cast<double>(count) : 0;

  // A running sum of squares would cancel badly, so the deviations get a second pass. The block is
  // in the cache, which makes that cheap. The first pass has no registers left for the maximum.
  Lanes<double> squares{};
  Lanes<Number> most = lanes_of(-kInfinity);
  for_each_in_lanes(count, [&](size_t i, size_t lane) {
    squares[lane] += (numbers[i] - mean) * (numbers[i] - mean);
    most[lane] = greater(most[lane], numbers[i]);
  });
  return {.finite = static_cast<int64_t>(count),
          .zeros = join_lanes(zeros, std::plus()),
          .min = join_lanes(least, lesser),
          .max = join_lanes(most, greater),
          .mean = mean,
          .squared_deviations = sum_of(squares)};
}

template <class Number>
Moments moments_of(NumberSpan<Number> numbers) {
  Moments moments = run_kernel<moments_of_finite<Number>>(numbers);
  if (std::isfinite(moments.mean)) return moments;
  std::string kept;
  int64_t nans = 0;
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (std::isfinite(numbers[i])) append(kept, numbers[i]);
    nans += std::isnan(numbers[i]) ? 1 : 0;
  }
  moments = run_kernel<moments_of_finite<Number>>(NumberSpan<Number>{kept});
  moments.nans = nans;
  moments.infinities = std::ssize(numbers) - moments.finite - nans;
  return moments;
}

template <class Number>
double add_up_squares(NumberSpan<Number> numbers) {
  Lanes<double> squares{};
  for_each_in_lanes(numbers.size(), [&](size_t i, size_t lane) {
    const double number = numbers[i];
    squares[lane] += number * number;
  });
  return sum_of(squares);
}

/// The sums of a Change, in `kCount` lanes.
template <size_t kCount, bool kFuses>
struct ChangeLanes {
  std::array<double, kCount> a_squares{};
  std::array<double, kCount> b_squares{};
  std::array<double, kCount> difference_squares{};
  std::array<double, kCount> products{};

  void add(size_t lane, double a, double b) {
    const auto add_product = [](double& sum, double x, double y) {
      sum = kFuses ? std::fma(x, y, sum) : sum + x * y;
    };
    add_product(a_squares[lane], a, a);
    add_product(b_squares[lane], b, b);
    add_product(products[lane], a, b);
    difference_squares[lane] += (b - a) * (b - a);
  }
};

/// Four sums in all lanes would not fit the registers, so a few lanes are added up at a time.
template <class Number, bool kFuses>
Change add_up_change(NumberSpan<Number> a, NumberSpan<Number> b) {
  constexpr size_t kFew = 8;
  const size_t whole = a.size() / kLanes * kLanes;
  ChangeLanes<kLanes, kFuses> all;
  for (size_t first_lane = 0; first_lane < kLanes; first_lane += kFew) {
    ChangeLanes<kFew, kFuses> few;
    for (size_t first = first_lane; first < whole; first += kLanes) {
#pragma GCC unroll 1
      for (size_t lane = 0; lane < kFew; ++lane) few.add(lane, a[first + lane], b[first + lane]);
    }
    std::ranges::copy(few.a_squares, &all.a_squares[first_lane]);
    std::ranges::copy(few.b_squares, &all.b_squares[first_lane]);
    std::ranges::copy(few.difference_squares, &all.difference_squares[first_lane]);
    std::ranges::copy(few.products, &all.products[first_lane]);
  }
  for (size_t i = whole; i < a.size(); ++i) all.add(i - whole, a[i], b[i]);
  return {sum_of(all.a_squares), sum_of(all.b_squares), sum_of(all.difference_squares),
          sum_of(all.products)};
}

}  // namespace

void Moments::add(const NumberBlock& numbers) {
  merge(numbers.visit([](auto span) { return moments_of(span); }));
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

double sum_of_squares(const NumberBlock& numbers) {
  return numbers.visit([]<class Number>(NumberSpan<Number> span) {
    return run_kernel<add_up_squares<Number>>(span);
  });
}

Change change_between(const NumberBlock& a, const NumberBlock& b) {
  return a.visit_with(b, []<class Number>(NumberSpan<Number> of_a, NumberSpan<Number> of_b) {
    // The product of two floats is exact in a double, so fusing it with its sum changes no bit.
    if constexpr (std::is_same_v<Number, float>) {
      if (vector_unit() >= VectorUnit::avx2) {
        return run_kernel<add_up_change<Number, /*kFuses=*/true>>(of_a, of_b);
      }
    }
    return run_kernel<add_up_change<Number, /*kFuses=*/false>>(of_a, of_b);
  });
}

}  // namespace shardkit
