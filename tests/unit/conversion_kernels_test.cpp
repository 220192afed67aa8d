/// Casts, dequantising and weighted sums against their definitions, one element at a time. CTest
/// runs these on each vector unit.
#include <doctest/doctest.h>

#include <cmath>

#include "lib/base/bytes.hpp"
#include "lib/numeric/dequantize.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/numeric/float_formats.hpp"
#include "lib/numeric/weighted_sum.hpp"
#include "tests/support/random_numbers.hpp"

namespace shardkit::testing {
namespace {

struct PlainCast {
  std::string elements;
  CastLosses losses;
};

PlainCast cast_one_by_one(DType from, std::string_view elements, DType to) {
  PlainCast cast;
  with_float_format(from, [&]<class From>(From /*format*/) {
    with_float_format(to, [&]<class To>(To /*format*/) {
      for (size_t at = 0; at < elements.size(); at += sizeof(typename From::Bits)) {
        const auto before = From::value(load<typename From::Bits>(&elements[at]));
        const auto after = To::from(static_cast<float>(before));
        append(cast.elements, after);
        cast.losses += {std::isfinite(before) && std::isinf(To::value(after)) ? 1 : 0,
                        before != 0 && To::value(after) == 0 ? 1 : 0};
      }
    });
  });
  return cast;
}

bool casts_plainly(DType from, std::string_view elements, DType to) {
  const PlainCast wanted = cast_one_by_one(from, elements, to);
  std::string cast(wanted.elements.size(), '\0');
  const CastLosses losses = cast_elements(from, elements, to, cast.data());
  return cast == wanted.elements && losses.overflows == wanted.losses.overflows &&
         losses.underflows == wanted.losses.underflows;
}

/// Every value of the upper 16 bits. Below them a wider type has the edges of each rounding.
std::string every_upper_half(DType dtype, std::mt19937& random) {
  constexpr std::array<uint16_t, 8> kEdges = {0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x8000, 0xffff};
  std::string elements;
  for (uint32_t upper = 0; upper <= 0xffff; ++upper) {
    for (size_t i = 0; i < (dtype == DType::float32 ? kEdges.size() : 1); ++i) {
      if (dtype == DType::float32) append(elements, kEdges[i]);
      if (dtype == DType::float64) elements += random_bytes(random, 6);
      append<uint16_t>(elements, upper);
    }
  }
  return elements;
}

void check_scaled_row(DType from, const Float8Scaler::Row& row, DType to) {
  std::vector<double> numbers;
  decode_numbers(from, row.elements, numbers);
  std::vector<float> products;
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    const double factor = row.factors[(row.first + i * row.step) / row.block_size];
    products.push_back(static_cast<float>(numbers[i]) * static_cast<float>(factor));
  }
  const PlainCast wanted = cast_one_by_one(DType::float32, bytes_of_numbers(products), to);
  std::string scaled(wanted.elements.size(), '\0');
  CHECK(Float8Scaler(from, to).scale(row, scaled.data()) == (wanted.losses.overflows > 0));
  CHECK_MESSAGE((scaled == wanted.elements), dtype_name(from), " to ", dtype_name(to));
}

std::string finite_codes_of(DType dtype) {
  std::string codes;
  for (int bits = 0; bits < 256; ++bits) {
    const std::string code(1, static_cast<char>(bits));
    if (are_all_finite(dtype, code)) codes += code;
  }
  return codes;
}

constexpr std::array kScaledTypes = {DType::float8_e4m3fn, DType::float8_e5m2,
                                     DType::float8_e4m3fnuz, DType::float8_e5m2fnuz};

TEST_SUITE("kernels") {
  TEST_CASE("every cast gives the bits and the losses of its definition") {
    std::mt19937 random(1);
    for (const DType from : kCastableTypes) {
      const std::string elements = every_upper_half(from, random);
      for (const DType to : kCastableTypes) {
        INFO(dtype_name(from), " to ", dtype_name(to));
        CHECK(casts_plainly(from, elements, to));
        for (int64_t count = 0; count < 40; ++count) {
          CHECK(casts_plainly(from, random_bytes(random, count * element_bytes(from)), to));
        }
      }
    }
  }

  TEST_CASE("a cast counts a single loss among ordinary values, wherever it lies") {
    for (const float odd : {65520.0F, -65520.0F, 0x1p-25F, -0x1p-25F, 3.4e38F, 0x1p-140F}) {
      for (const size_t at : {0, 7, 2047, 2048, 2100}) {
        std::vector<float> values(2101, 1);
        values[at] = odd;
        CHECK(casts_plainly(DType::float32, bytes_of_numbers(values), DType::float16));
        CHECK(casts_plainly(DType::float32, bytes_of_numbers(values), DType::bfloat16));
      }
    }
  }

  TEST_CASE("every finite float8 is scaled right by factors of every exponent and sign") {
    std::mt19937 random(2);
    for (const DType from : kScaledTypes) {
      const std::string codes = finite_codes_of(from);
      for (uint32_t upper = 0; upper < 512; ++upper) {
        // Short mantissas make ties.
        const auto mantissa = static_cast<uint32_t>(random()) & (upper % 2 ? 0x7fffff : 0x7f8000);
        const double factor = std::bit_cast<float>(upper << 23 | (upper % 3 ? mantissa : 0));
        check_scaled_row(from, {codes, &factor, /*block_size=*/256}, DType::bfloat16);
      }
    }
  }

  TEST_CASE("a float8 row meets the right factors, with any block size, start and step") {
    std::mt19937 random(3);
    std::normal_distribution<float> normal;
    for (int round = 0; round < 320; ++round) {
      const DType from = kScaledTypes[round % 4];
      const std::string finite = finite_codes_of(from);
      std::string codes = random_bytes(random, 1 + random() % (round % 7 == 0 ? 5000 : 300));
      if (round % 3 != 0) {
        for (char& code : codes) code = finite[random() % finite.size()];
      }
      Float8Scaler::Row row{.elements = codes};
      row.block_size = 1 + static_cast<int64_t>(random() % 140);
      row.first = static_cast<int64_t>(random() % row.block_size);
      row.step = round % 5 < 3 ? 1 : 1 + static_cast<int64_t>(random() % 9);
      std::vector<double> factors((row.first + (codes.size() - 1) * row.step) / row.block_size + 1);
      for (double& factor : factors) factor = normal(random);
      row.factors = factors.data();
      check_scaled_row(from, row, kCastableTypes[round / 4 % 4]);
    }
  }

  TEST_CASE("MXFP4 gives each code's number times each scale, in whole groups and in parts") {
    std::mt19937 random(4);
    std::string packed;
    std::string scales;
    for (int scale = 0; scale < 256; ++scale) {
      packed += std::string("\x10\x32\x54\x76\x98\xba\xdc\xfe") + random_bytes(random, 8);
      scales += static_cast<char>(scale);
    }
    std::vector<double> codes;
    decode_numbers(DType::float4_e2m1fn_x2, packed, codes);
    for (const Mxfp4Decoder::Codes wanted :
         {Mxfp4Decoder::Codes{0, 32, 1}, {1, 31, 1}, {1, 11, 3}}) {
      std::vector<double> exact;
      for (int scale = 0; scale < 256; ++scale) {
        for (int64_t i = 0; i < wanted.count; ++i) {
          exact.push_back(
              std::ldexp(codes[32 * scale + wanted.first + i * wanted.step], scale - 127));
        }
      }
      for (const DType to : kCastableTypes) {
        std::string decoded(exact.size() * element_bytes(to), '\0');
        Mxfp4Decoder::to(to).decode(packed, scales, wanted, decoded.data());
        std::string plain(bytes_of_numbers(exact));
        if (to != DType::float64) plain = cast_one_by_one(DType::float64, plain, to).elements;
        CHECK((decoded == plain));
      }
    }
  }

  TEST_CASE("terms are added in their order, however many share a pass") {
    std::mt19937 random(5);
    std::normal_distribution<double> normal;
    constexpr size_t kCount = 77;
    for (const DType dtype : kCastableTypes) {
      for (size_t at_once = 1; at_once <= WeightedSum::kMostTerms; ++at_once) {
        std::vector<std::string> inputs(2 * at_once);
        std::vector<WeightedSum::Term> terms;
        std::vector<double> wanted(kCount);
        std::vector<double> numbers(kCount);
        for (std::string& input : inputs) {
          for (double& number : numbers) number = normal(random);
          input = cast_one_by_one(DType::float64, bytes_of_numbers(numbers), dtype).elements;
          terms.push_back({input.data(), normal(random)});
          decode_numbers(dtype, input, numbers);
          for (size_t i = 0; i < kCount; ++i) wanted[i] += terms.back().weight * numbers[i];
        }
        std::string room(kCount * sizeof(double), '\1');
        WeightedSum sum(room, /*is_empty=*/true);
        sum.add(dtype, std::span(terms).first(at_once));
        sum.add(dtype, std::span(terms).last(at_once));
        CHECK((room == bytes_of_numbers(wanted)));
      }
    }
  }
}

}  // namespace
}  // namespace shardkit::testing
