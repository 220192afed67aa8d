/// The vector kernels against plain loops. CTest runs these on each vector unit.
#include <doctest/doctest.h>
#include <zlib.h>

#include <cmath>
#include <cstring>
#include <random>

#include "lib/base/crc.hpp"
#include "lib/geometry/strided.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/numeric/statistics.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {
namespace {

std::string random_bytes(std::mt19937& random, size_t count) {
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

TEST_SUITE("kernels") {
  TEST_CASE("every bit pattern of a small float is called finite just if its number is") {
    for (const DType dtype :
         {DType::float16, DType::bfloat16, DType::float8_e4m3fn, DType::float8_e5m2,
          DType::float8_e4m3fnuz, DType::float8_e5m2fnuz, DType::float8_e8m0fnu}) {
      const int64_t width = element_bytes(dtype);
      int wrong = 0;
      std::vector<double> numbers;
      for (uint32_t bits = 0; bits < 1U << (8 * width); ++bits) {
        std::string elements(151 * width, '\1');
        char* const one = &elements[bits % 151 * width];
        std::memcpy(one, &bits, width);
        decode_numbers(dtype, {one, static_cast<size_t>(width)}, numbers);
        wrong += are_all_finite(dtype, elements) != std::isfinite(numbers[0]) ? 1 : 0;
      }
      CHECK_MESSAGE(wrong == 0, dtype_name(dtype));
    }
  }

  TEST_CASE("CRCs and their joins are zlib's, at any length") {
    std::mt19937 random(1);
    for (int round = 0; round < 300; ++round) {
      const std::string bytes = random_bytes(random, random() % 5000);
      const auto before = static_cast<uint32_t>(random());
      CHECK(crc_of(bytes, before) ==
            crc32_z(before, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
      const int64_t length = static_cast<int64_t>(random()) << (random() % 24);
      CHECK(join_crcs(before, 7, length) == crc32_combine64(before, 7, length));
    }
  }

  TEST_CASE("a cast is told from one that differs in any one element") {
    std::mt19937 random(3);
    std::normal_distribution<float> normal;
    for (const DType to : {DType::bfloat16, DType::float16, DType::float32, DType::float64}) {
      std::vector<float> values(100);
      for (float& value : values) value = normal(random);
      values[3] = 1 + 0x1p-8F;  // a tie in bfloat16
      const std::string_view elements(reinterpret_cast<const char*>(values.data()),
                                      values.size() * sizeof(float));
      std::string cast(values.size() * element_bytes(to), '\0');
      cast_elements(DType::float32, elements, to, cast.data());
      CHECK(casts_to(DType::float32, elements, to, cast.data()));
      for (char& byte : cast) {
        byte ^= 1;
        CHECK_FALSE(casts_to(DType::float32, elements, to, cast.data()));
        byte ^= 1;
      }
      values[50] = std::numeric_limits<float>::quiet_NaN();
      cast_elements(DType::float32, elements, to, cast.data());
      CHECK_FALSE(casts_to(DType::float32, elements, to, cast.data()));
    }
  }

  TEST_CASE("a strided copy moves each element of any permutation") {
    std::mt19937 random(2);
    for (int round = 0; round < 60; ++round) {
      const int64_t width = int64_t{1} << (round % 5);
      Shape sizes(2 + random() % 2);
      for (int64_t& size : sizes) {
        size = 1 + static_cast<int64_t>(random() % (sizes.size() == 2 ? 150 : 20));
      }
      Shape order = row_major_strides(Shape(sizes.size(), 2));
      std::ranges::shuffle(order, random);
      const Shape from_strides = dense_strides_like(sizes, order);
      const Box box = whole_box(sizes);
      const std::string from = random_bytes(random, volume(sizes) * width);
      std::string wanted;
      for_each_cell(box, [&](const Shape& cell) {
        wanted.append(from, offset_in(box, from_strides, cell) * width, width);
      });
      std::string to(from.size(), '\0');
      copy_strided(to.data(), row_major_strides(sizes), from.data(), from_strides, sizes, width);
      CHECK((to == wanted));
    }
  }

  TEST_CASE("moments leave NaN and infinity out, at any length") {
    for (int count = 2; count < 140; ++count) {
      std::vector<double> numbers;
      for (int i = 0; i < count; ++i) numbers.push_back(i);
      if (count % 2 == 0) numbers.insert(numbers.begin() + count / 2, {NAN, -INFINITY, NAN});
      Moments moments;
      moments.add(numbers);
      CHECK(std::tie(moments.finite, moments.zeros, moments.min, moments.max) ==
            std::tuple(count, 1, 0, count - 1));
      CHECK(std::tie(moments.nans, moments.infinities) ==
            (count % 2 == 0 ? std::tuple(2, 1) : std::tuple(0, 0)));
      CHECK(moments.mean == (count - 1) / 2.0);
      CHECK(moments.standard_deviation() == doctest::Approx(std::sqrt(count * (count + 1) / 12.0)));
    }
  }

  TEST_CASE("the zeros of two signs differ by nothing, and only where equality is exact") {
    std::vector<double> a(70, 2);
    std::vector<double> b = a;
    a[3] = 0.0;
    b[3] = -0.0;
    b[69] = 2.5;
    std::vector<double> absolute(a.size());
    std::vector<double> relative(a.size());
    const auto measure = [&](std::optional<Tolerance> tolerance) {
      const Distances found = measure_distances(a, b, tolerance, absolute.data(), relative.data());
      return std::tuple(found.differing, found.absolute, found.relative, absolute[3]);
    };
    CHECK(measure(std::nullopt) == std::tuple(2, 0.5, 0.2, 0.0));
    CHECK(measure(Tolerance{.absolute = 0.4}) == std::tuple(1, 0.5, 0.2, -1.0));
    CHECK(measure(Tolerance{.relative = INFINITY}) == std::tuple(0, -1.0, -1.0, -1.0));
  }
}

}  // namespace
}  // namespace shardkit::testing
