#include "lib/numeric/dequantize.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "lib/base/bytes.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/element_values.hpp"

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
    for (int64_t i = 0; i < wanted.count; ++i) {
      const int64_t nth = wanted.first + i * wanted.step;
      const int code = (static_cast<std::uint8_t>(part[nth >> 1]) >> (4 * (nth & 1))) & 0xf;
      std::memcpy(out + i * kWidth, values + code * kWidth, kWidth);
    }
    part += part_bytes;
    out += wanted.count * kWidth;
  }
}

}  // namespace

bool is_signed_float8(DType dtype) {
  return dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2 ||
         dtype == DType::float8_e4m3fnuz || dtype == DType::float8_e5m2fnuz;
}

Float8Scaler::Float8Scaler(DType from, DType to) : to_(to) {
  const std::vector<double> numbers = numbers_of_bytes(from, values_.size());
  for (size_t bits = 0; bits < values_.size(); ++bits) {
    values_[bits] = static_cast<float>(numbers[bits]);
  }
}

CastLosses Float8Scaler::scale(std::string_view elements, float factor, char* out) const {
  constexpr size_t kBlock = 128;
  const int64_t width = element_bytes(to_);
  std::array<char, kBlock * sizeof(float)> products;
  CastLosses losses;
  for (size_t done = 0; done < elements.size(); done += kBlock) {
    const std::string_view some = elements.substr(done, kBlock);
    for (size_t i = 0; i < some.size(); ++i) {
      store(&products[i * sizeof(float)], values_[static_cast<std::uint8_t>(some[i])] * factor);
    }
    losses += cast_elements(DType::float32, {products.data(), some.size() * sizeof(float)}, to_,
                            out + done * width);
  }
  return losses;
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
