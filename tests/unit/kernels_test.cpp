/// The vector kernels against plain loops. CTest runs these on each vector unit.
#include <doctest/doctest.h>
#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "lib/base/crc.hpp"
#include "lib/geometry/strided.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/element_values.hpp"
#include "tests/support/helpers.hpp"
#include "tests/support/random_numbers.hpp"

namespace shardkit::testing {
namespace {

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

  TEST_CASE("the CRCs of long ranges are zlib's, at any length and alignment") {
    std::mt19937 random(5);
    const std::string all = random_bytes(random, 100000);
    for (size_t length = 14000; length < all.size() - 64; length += length < 15000 ? 1 : 223) {
      const std::string_view bytes = std::string_view(all).substr(random() % 64, length);
      const auto before = static_cast<uint32_t>(random());
      REQUIRE(crc_of(bytes, before) ==
              crc32_z(before, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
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

  TEST_CASE("a transposition moves each element of a source with several strips") {
    std::mt19937 random(4);
    for (const int64_t width : {1, 2, 4, 8}) {
      for (const int64_t groups : {3, 8}) {
        // The two outer dims continue each other on both sides, as an MXFP4 weight's do.
        const Shape sizes{groups, 32, 531};
        const int64_t columns = groups * 32;
        const std::string from = random_bytes(random, volume(sizes) * width);
        std::string wanted;
        for (int64_t i = 0; i < volume(sizes); ++i) {
          wanted.append(from, (i % sizes[2] * columns + i / sizes[2]) * width, width);
        }
        std::string to(from.size(), '\0');
        copy_strided(to.data(), row_major_strides(sizes), from.data(), Shape{32, 1, columns}, sizes,
                     width);
        CHECK((to == wanted));
      }
    }
  }
}

}  // namespace
}  // namespace shardkit::testing
