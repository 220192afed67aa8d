/// Statistics and distances against their definitions, one element at a time. CTest runs these on
/// each vector unit.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

#include "lib/base/vectors.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/distances.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/numeric/statistics.hpp"
#include "tests/support/random_numbers.hpp"

namespace shardkit::testing {
namespace {

/// Numbers that are rounded to a dtype.
struct StoredNumbers {
  StoredNumbers(DType type, const std::vector<double>& exact)
      : dtype(type), elements(bytes_of_numbers(exact)) {
    if (dtype != DType::float64) {
      elements.resize(exact.size() * element_bytes(dtype));
      cast_elements(DType::float64, bytes_of_numbers(exact), dtype, elements.data());
    }
    decode_numbers(dtype, elements, numbers);
  }

  [[nodiscard]] NumberBlock block(size_t first = 0, size_t count = kDecodeBlock) const {
    const int64_t width = element_bytes(dtype);
    NumberBlock block;
    block.decode(dtype, std::string_view(elements).substr(first * width, count * width));
    return block;
  }

  DType dtype;
  std::string elements;
  std::vector<double> numbers;
};

double sum_in_lanes(size_t count, const std::function<double(size_t)>& term) {
  Lanes<double> sums{};
  for (size_t i = 0; i < count; ++i) sums[i % kLanes] += term(i);
  return sum_of(sums);
}

/// Finite numbers of `dtype` with any of its exponents, and some zeros of both signs.
std::vector<double> wild_numbers(std::mt19937& random, DType dtype, size_t count) {
  std::vector<double> numbers;
  decode_numbers(dtype, random_bytes(random, count * element_bytes(dtype)), numbers);
  for (double& number : numbers) {
    if (!(std::abs(number) < 1e150) || random() % 200 == 0) number = random() % 2 ? 0.0 : -0.0;
  }
  return numbers;
}

void check_distances(const StoredNumbers& a, const StoredNumbers& b,
                     std::optional<Tolerance> tolerance) {
  constexpr int64_t kBlock = 256;
  const int64_t count = std::ssize(a.numbers);
  Distances found;
  DifferenceMarks marks;
  marks.reset(count);
  for (int64_t at = 0; at < count; at += kBlock) {
    measure_distances(a.block(at, kBlock), b.block(at, kBlock), tolerance, at, found, marks);
  }
  Distances wanted;
  int wrong_marks = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double distance = std::abs(a.numbers[i] - b.numbers[i]);
    const double size = std::abs(b.numbers[i]);
    const bool is_equal =
        tolerance ? distance == 0 || distance <= tolerance->absolute + tolerance->relative * size
                  : distance == 0 && std::signbit(a.numbers[i]) == std::signbit(b.numbers[i]);
    wrong_marks += marks.has_any(i, 1) == is_equal ? 1 : 0;
    if (is_equal) continue;
    ++wanted.differing;
    wanted.consider(distance, size, i);
  }
  CHECK(wrong_marks == 0);
  CHECK(found.differing == wanted.differing);
  for (const auto worst : {&Distances::absolute, &Distances::relative}) {
    CHECK((found.*worst).error == (wanted.*worst).error);
    CHECK((found.*worst).position == (wanted.*worst).position);
  }
}

TEST_SUITE("kernels") {
  TEST_CASE("moments leave NaN and infinity out, at any length") {
    for (int count = 2; count < 140; ++count) {
      std::vector<double> numbers;
      for (int i = 0; i < count; ++i) numbers.push_back(i);
      if (count % 2 == 0) numbers.insert(numbers.begin() + count / 2, {NAN, -INFINITY, NAN});
      Moments moments;
      moments.add(StoredNumbers(kCastableTypes[count / 2 % 4], numbers).block());
      CHECK(std::tie(moments.finite, moments.zeros, moments.min, moments.max) ==
            std::tuple(count, 1, 0, count - 1));
      CHECK(std::tie(moments.nans, moments.infinities) ==
            (count % 2 == 0 ? std::tuple(2, 1) : std::tuple(0, 0)));
      CHECK(moments.mean == (count - 1) / 2.0);
      CHECK(moments.standard_deviation() == doctest::Approx(std::sqrt(count * (count + 1) / 12.0)));
    }
  }

  TEST_CASE("moments and changes have the very bits of plain sums in lanes") {
    std::mt19937 random(1);
    std::normal_distribution<double> normal;
    for (int round = 0; round < 200; ++round) {
      const DType dtype = kCastableTypes[round % 4];
      const size_t count = 1 + random() % (round < 160 ? 100 : kDecodeBlock);
      const auto draw = [&] {
        std::vector<double> numbers = wild_numbers(random, dtype, count);
        if (round % 3 != 0) std::ranges::generate(numbers, [&] { return normal(random); });
        return StoredNumbers(dtype, numbers);
      };
      const StoredNumbers stored_a = draw();
      const StoredNumbers stored_b = draw();
      const std::vector<double>& a = stored_a.numbers;
      const std::vector<double>& b = stored_b.numbers;
      const auto sum = [&](const auto& term) { return sum_in_lanes(count, term); };

      Moments moments;
      moments.add(stored_a.block());
      const double mean = sum([&](size_t i) { return a[i]; }) / static_cast<double>(count);
      CHECK(moments.mean == mean);
      CHECK(moments.squared_deviations ==
            sum([&](size_t i) { return (a[i] - mean) * (a[i] - mean); }));
      CHECK(moments.min == std::ranges::min(a));
      CHECK(moments.max == std::ranges::max(a));
      CHECK(moments.zeros == std::ranges::count(a, 0.0));

      const Change change = change_between(stored_a.block(), stored_b.block());
      CHECK(change.a_squares == sum([&](size_t i) { return a[i] * a[i]; }));
      CHECK(change.b_squares == sum([&](size_t i) { return b[i] * b[i]; }));
      CHECK(change.products == sum([&](size_t i) { return a[i] * b[i]; }));
      CHECK(change.difference_squares ==
            sum([&](size_t i) { return (b[i] - a[i]) * (b[i] - a[i]); }));
      CHECK(sum_of_squares(stored_a.block()) == change.a_squares);
    }
  }

  TEST_CASE("the first of the largest distances is found among ties, near ties and any range") {
    std::mt19937 random(2);
    std::normal_distribution<double> normal;
    for (int round = 0; round < 480; ++round) {
      const DType dtype = kCastableTypes[round % 4];
      const size_t count = 1 + random() % 700;
      std::vector<double> a = wild_numbers(random, dtype, count);
      std::vector<double> b = wild_numbers(random, dtype, count);
      const int kind = round / 4 % 6;
      const double unit = kind == 5 ? 0x1p-130 : 1;
      for (size_t i = 0; kind > 0 && i < count; ++i) {
        if (kind > 1) a[i] = normal(random) * unit;
        if (kind == 1 && b[i] == 0) b[i] = a[i];
        if (kind == 2 || kind == 5) b[i] = a[i] * 1.01;
        if (kind == 3) b[i] = a[i] + 0.5;
        if (kind == 4) b[i] = random() % 50 == 0 ? -a[i] : a[i];
      }
      for (const std::optional<Tolerance> tolerance :
           {std::optional<Tolerance>(), {{.absolute = 1e-3, .relative = 0.0099}}}) {
        check_distances({dtype, a}, {dtype, b}, tolerance);
      }
    }
  }

  TEST_CASE("the zeros of two signs differ by nothing, and only where equality is exact") {
    std::vector<double> a(70, 2);
    std::vector<double> b = a;
    a[3] = 0.0;
    b[3] = -0.0;
    b[69] = 2.5;
    const auto measure = [&](std::optional<Tolerance> tolerance) {
      Distances found;
      DifferenceMarks marks;
      marks.reset(std::ssize(a));
      measure_distances(StoredNumbers(DType::float32, a).block(),
                        StoredNumbers(DType::float32, b).block(), tolerance, 0, found, marks);
      return std::tuple(found.differing, found.absolute.error, found.relative.error,
                        marks.has_any(3, 1));
    };
    CHECK(measure(std::nullopt) == std::tuple(2, 0.5, 0.2, true));
    CHECK(measure(Tolerance{.absolute = 0.4}) == std::tuple(1, 0.5, 0.2, false));
    CHECK(measure(Tolerance{.relative = INFINITY}) == std::tuple(0, -1.0, -1.0, false));
  }

  TEST_CASE("a mark is found in just the ranges that hold it") {
    for (const int64_t position : {0, 31, 32, 70}) {
      DifferenceMarks marks;
      marks.reset(100);
      marks.mark(position);
      int wrong = 0;
      for (int64_t first = 0; first < 100; ++first) {
        for (int64_t end = first; end <= 100; ++end) {
          const bool holds = first <= position && position < end;
          wrong += marks.has_any(first, end - first) != holds ? 1 : 0;
        }
      }
      CHECK(wrong == 0);
    }
  }
}

}  // namespace
}  // namespace shardkit::testing
