#include "lib/numeric/dequantize.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "lib/base/bytes.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/vectors.hpp"
#include "lib/numeric/byte_shuffles.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/numeric/float_formats.hpp"

namespace shardkit {
namespace {

constexpr int64_t kFloat4Codes = 16;

/// The numbers of the first `count` bit patterns of a type of one byte.
std::vector<double> numbers_of_bytes(DType dtype, size_t count) {
  std::string bytes;
  for (size_t bits = 0; bits < count; ++bits) bytes += static_cast<char>(bits);
  std::vector<double> numbers;
  decode_numbers(dtype, bytes, numbers);
  return numbers;
}

bool has_infinities(DType dtype, std::string_view elements) {
  std::vector<double> numbers;
  decode_numbers(dtype, elements, numbers);
  return std::ranges::any_of(numbers, [](double number) { return std::isinf(number); });
}

template <int64_t kWidth>
void look_up_codes(const char* table, std::string_view packed, std::string_view scales,
                   Mxfp4Decoder::Codes wanted, char* out) {
  const size_t part_bytes = packed.size() / scales.size();
  const char* part = packed.data();
  for (const char scale : scales) {
    const char* values = table + static_cast<std::uint8_t>(scale) * kFloat4Codes * kWidth;
    const auto look_up = [&](int64_t i, int64_t nth) {
      const int code = (static_cast<std::uint8_t>(part[nth >> 1]) >> (4 * (nth & 1))) & 0xf;
      std::memcpy(out + i * kWidth, values + code * kWidth, kWidth);
    };
    if (wanted.count == Mxfp4Decoder::kGroupElements) {
#pragma GCC unroll 32
      for (int64_t i = 0; i < Mxfp4Decoder::kGroupElements; ++i) look_up(i, i);
    } else {
      for (int64_t i = 0; i < wanted.count; ++i) look_up(i, wanted.first + i * wanted.step);
    }
    part += part_bytes;
    out += wanted.count * kWidth;
  }
}

/// Decodes whole groups to a type of 16 bits.
void shuffle_whole_groups(const char* table, const char* packed, std::string_view scales,
                          char* out) {
  constexpr int64_t kRowBytes = kFloat4Codes * sizeof(std::uint16_t);
  for (const char scale : scales) {
    const auto values = SplitWords::split(table + static_cast<std::uint8_t>(scale) * kRowBytes);
    const auto pairs = load<ByteVector>(packed);
    packed += sizeof pairs;
    for (const ByteVector codes : interleave_bytes(pairs & 0xf, pairs >> 4)) {
      for (const WordVector words : values.at(codes).joined()) {
        store(out, words);
        out += sizeof words;
      }
    }
  }
}

/// Calls `visit(at, count, factor)` for each run of the row's elements that lie in one block.
template <class Visit>
void for_each_scaled_run(const Float8Scaler::Row& row, const Visit& visit) {
  const double* factor = row.factors;
  int64_t place = row.first;
  for (int64_t at = 0; at < std::ssize(row.elements);) {
    for (; place >= row.block_size; place -= row.block_size) ++factor;
    const int64_t rest = row.block_size - place;
    const int64_t count =
        std::min(row.step == 1 ? rest : ceil_div(rest, row.step), std::ssize(row.elements) - at);
    visit(at, count, static_cast<float>(*factor));
    at += count;
    place += count * row.step;
  }
}

void multiply_by_factors(const float* values, Float8Scaler::Row row, char* __restrict products) {
  for_each_scaled_run(row, [&](int64_t at, int64_t count, float factor) {
    for (int64_t i = at; i < at + count; ++i) {
      store(products + i * sizeof(float),
            values[static_cast<std::uint8_t>(row.elements[i])] * factor);
    }
  });
}

/// Scales finite elements to bfloat16. Returns false, with `out` undefined, if a factor is so large
/// or small that a product might be no normal number.
///
/// Doubling an element only adds 1 to the exponent of its rounded product. So the products of the
/// two lowest exponents are looked up, and the rest of an element's exponent is added.
template <int kMantissaBits>
bool shuffle_to_bfloat16(const float* values, Float8Scaler::Row row, char* out) {
  constexpr int kBfloat16MantissaBits = 7;
  constexpr std::uint8_t kLowestExponent = 1 << kMantissaBits;
  constexpr std::uint8_t kExponentMask = 0x80 - kLowestExponent;
  constexpr auto kWidth = static_cast<int64_t>(sizeof(std::uint16_t));
  constexpr auto kAtOnce = static_cast<int64_t>(sizeof(ByteVector));
  bool are_factors_moderate = true;
  for_each_scaled_run(row, [&](int64_t at, int64_t count, float factor) {
    are_factors_moderate &= std::abs(factor) >= 0x1p-100F && std::abs(factor) <= 0x1p100F;
    std::array<char, kAtOnce * kWidth> products;
#pragma GCC unroll 1
    for (int64_t code = 0; code < kAtOnce; ++code) {
      store<std::uint16_t>(&products[code * kWidth],
                           round_to_bfloat16(Float32::from(values[code] * factor)));
    }
    const auto table = SplitWords::split(products.data());
    const auto scale_vector = [&](const char* from, char* to) {
      const auto codes = load<ByteVector>(from);
      const ByteVector exponents = codes & kExponentMask;
      const ByteVector rest = greater(exponents, ByteVector{} + kLowestExponent) - kLowestExponent;
      SplitWords found = table.at((codes - rest) & 0xf);
      found.high ^= codes & 0x80;
      const std::array<WordVector, 2> words = found.joined();
      const std::array<WordVector, 2> raises = SplitWords{.low = rest, .high = {}}.joined();
      for (size_t i = 0; i < words.size(); ++i) {
        store(to + i * sizeof(WordVector),
              words[i] + (raises[i] << (kBfloat16MantissaBits - kMantissaBits)));
      }
    };
    const char* from = row.elements.data() + at;
    char* to = out + at * kWidth;
    for (; count >= kAtOnce; count -= kAtOnce, from += kAtOnce, to += kAtOnce * kWidth) {
      scale_vector(from, to);
    }
    if (count == 0) return;
    std::array<char, kAtOnce> last{};
    std::memcpy(last.data(), from, count);
    scale_vector(last.data(), products.data());
    std::memcpy(to, products.data(), count * kWidth);
  });
  return are_factors_moderate;
}

}  // namespace

bool is_signed_float8(DType dtype) {
  return dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2 ||
         dtype == DType::float8_e4m3fnuz || dtype == DType::float8_e5m2fnuz;
}

Float8Scaler::Float8Scaler(DType from, DType to) : from_(from), to_(to) {
  const std::vector<double> numbers = numbers_of_bytes(from, values_.size());
  for (size_t bits = 0; bits < values_.size(); ++bits) {
    values_[bits] = static_cast<float>(numbers[bits]);
  }
}

bool Float8Scaler::scale(const Row& row, char* out) const {
  if (to_ == DType::bfloat16 && are_all_finite(from_, row.elements)) {
    const bool is_e4m3 = from_ == DType::float8_e4m3fn || from_ == DType::float8_e4m3fnuz;
    const bool is_done = is_e4m3 ? run_kernel<shuffle_to_bfloat16<3>>(values_.data(), row, out)
                                 : run_kernel<shuffle_to_bfloat16<2>>(values_.data(), row, out);
    if (is_done) return false;
  }
  std::array<char, kDecodeBlock * sizeof(float)> products;
  CastLosses losses;
  for (int64_t done = 0; done < std::ssize(row.elements); done += kDecodeBlock) {
    const int64_t place = row.first + done * row.step;
    const Row some{.elements = row.elements.substr(done, kDecodeBlock),
                   .factors = row.factors + place / row.block_size,
                   .block_size = row.block_size,
                   .first = place % row.block_size,
                   .step = row.step};
    run_kernel<multiply_by_factors>(values_.data(), some, products.data());
    losses += cast_elements(DType::float32, {products.data(), some.elements.size() * sizeof(float)},
                            to_, out + done * element_bytes(to_));
  }
  return losses.overflows > 0;
}

Mxfp4Decoder::Mxfp4Decoder(DType dtype) : dtype_(dtype), width_(element_bytes(dtype)) {
  constexpr int kScaleBias = 127;
  // Each byte gives two numbers, of which the first is that of its low half.
  const std::vector<double> pairs = numbers_of_bytes(DType::float4_e2m1fn_x2, kFloat4Codes);
  std::string exact;
  for (int scale = 0; scale < kScales; ++scale) {
    for (int64_t code = 0; code < kFloat4Codes; ++code) {
      append(exact, std::ldexp(pairs[2 * code], scale - kScaleBias));
    }
  }
  if (dtype == DType::float64) {
    // A cast goes through float32, in which the largest values overflow.
    table_ = std::move(exact);
    return;
  }
  table_.resize(kScales * kFloat4Codes * width_);
  cast_elements(DType::float64, exact, dtype, table_.data());
  const int64_t row_bytes = kFloat4Codes * width_;
  while (has_infinities(
      dtype, {&table_[largest_safe_scale_ * row_bytes], static_cast<size_t>(row_bytes)})) {
    --largest_safe_scale_;
  }
}

const Mxfp4Decoder& Mxfp4Decoder::to(DType dtype) {
  static constexpr std::array kTypes = {DType::float64, DType::float32, DType::float16,
                                        DType::bfloat16};
  static const std::array decoders = {Mxfp4Decoder(kTypes[0]), Mxfp4Decoder(kTypes[1]),
                                      Mxfp4Decoder(kTypes[2]), Mxfp4Decoder(kTypes[3])};
  return decoders.at(std::ranges::find(kTypes, dtype) - kTypes.begin());
}

void Mxfp4Decoder::decode(std::string_view packed, std::string_view scales, Codes wanted,
                          char* out) const {
  if (width_ == sizeof(std::uint16_t) && wanted.count == kGroupElements) {
    return run_kernel<shuffle_whole_groups>(table_.data(), packed.data(), scales, out);
  }
  switch (width_) {
    case 2: return look_up_codes<2>(table_.data(), packed, scales, wanted, out);
    case 4: return look_up_codes<4>(table_.data(), packed, scales, wanted, out);
    default: return look_up_codes<8>(table_.data(), packed, scales, wanted, out);
  }
}

bool Mxfp4Decoder::has_overflowed(std::string_view scales, Codes wanted,
                                  const char* decoded) const {
  const size_t group_bytes = wanted.count * width_;
  for (size_t i = 0; i < scales.size(); ++i) {
    if (static_cast<std::uint8_t>(scales[i]) > largest_safe_scale_ &&
        has_infinities(dtype_, {decoded + i * group_bytes, group_bytes})) {
      return true;
    }
  }
  return false;
}

}  // namespace shardkit
