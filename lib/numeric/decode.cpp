#include "lib/numeric/decode.hpp"

#include <array>
#include <cmath>
#include <limits>

#include "lib/numeric/half.hpp"
#include "lib/support/bytes.hpp"

namespace shardkit {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

/// A small float with a sign, subnormals and no special values.
double minifloat(int bits, int exponent_bits, int mantissa_bits, int bias) {
  const int mantissa = bits & ((1 << mantissa_bits) - 1);
  const int exponent = (bits >> mantissa_bits) & ((1 << exponent_bits) - 1);
  const double magnitude =
      exponent == 0 ? std::ldexp(mantissa, 1 - bias - mantissa_bits)
                    : std::ldexp(mantissa + (1 << mantissa_bits), exponent - bias - mantissa_bits);
  return (bits >> (exponent_bits + mantissa_bits)) != 0 ? -magnitude : magnitude;
}

double decode_float8(DType dtype, int bits) {
  switch (dtype) {
    case DType::float8_e4m3fn: return (bits & 0x7f) == 0x7f ? kNaN : minifloat(bits, 4, 3, 7);
    case DType::float8_e5m2: return float16_to_float(static_cast<std::uint16_t>(bits << 8));
    case DType::float8_e4m3fnuz: return bits == 0x80 ? kNaN : minifloat(bits, 4, 3, 8);
    case DType::float8_e5m2fnuz: return bits == 0x80 ? kNaN : minifloat(bits, 5, 2, 16);
    default: return bits == 0xff ? kNaN : std::ldexp(1.0, bits - 127);
  }
}

const std::array<double, 256>& float8_table(DType dtype) {
  constexpr int kFirst = static_cast<int>(DType::float8_e4m3fn);
  static const auto tables = [] {
    std::array<std::array<double, 256>, static_cast<int>(DType::float8_e8m0fnu) - kFirst + 1> all{};
    for (size_t kind = 0; kind < all.size(); ++kind) {
      for (int bits = 0; bits < 256; ++bits) {
        all[kind][bits] = decode_float8(static_cast<DType>(kFirst + kind), bits);
      }
    }
    return all;
  }();
  return tables.at(static_cast<int>(dtype) - kFirst);
}

template <class Stored, class Decode>
void decode_each(std::string_view elements, std::vector<double>& numbers, const Decode& decode) {
  numbers.resize(elements.size() / sizeof(Stored));
  for (size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = static_cast<double>(decode(load<Stored>(elements.data() + i * sizeof(Stored))));
  }
}

void decode_float4(std::string_view elements, std::vector<double>& numbers) {
  numbers.clear();
  for (const char pair : elements) {
    numbers.push_back(minifloat(pair & 0xf, 2, 1, 1));
    numbers.push_back(minifloat((pair >> 4) & 0xf, 2, 1, 1));
  }
}

void decode_integers(DType dtype, std::string_view elements, std::vector<double>& numbers) {
  const DTypeTraits& traits = traits_of(dtype);
  numbers.resize(elements.size() / traits.bytes);
  for (size_t i = 0; i < numbers.size(); ++i) {
    const int64_t value = decode_integer(dtype, elements.data() + i * traits.bytes);
    numbers[i] = traits.kind == NumberKind::signed_integer
                     ? static_cast<double>(value)
                     : static_cast<double>(static_cast<std::uint64_t>(value));
  }
}

std::string format_real(double number, DType dtype) {
  if (std::isnan(number)) return "nan";
  std::string text = dtype == DType::float64 ? fmt::format("{}", number)
                                             : fmt::format("{}", static_cast<float>(number));
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

}  // namespace

void decode_numbers(DType dtype, std::string_view elements, std::vector<double>& numbers) {
  if (!is_floating(dtype)) return decode_integers(dtype, elements, numbers);
  const auto as_is = [](auto number) { return number; };
  switch (const DType component = traits_of(dtype).component) {
    case DType::float64: return decode_each<double>(elements, numbers, as_is);
    case DType::float32: return decode_each<float>(elements, numbers, as_is);
    case DType::float16: return decode_each<std::uint16_t>(elements, numbers, float16_to_float);
    case DType::bfloat16: return decode_each<std::uint16_t>(elements, numbers, bfloat16_to_float);
    case DType::float4_e2m1fn_x2: return decode_float4(elements, numbers);
    default:
      return decode_each<std::uint8_t>(
          elements, numbers, [&table = float8_table(component)](int bits) { return table[bits]; });
  }
}

int64_t decode_integer(DType dtype, const char* element) {
  const DTypeTraits& traits = traits_of(dtype);
  std::uint64_t bits = 0;
  std::memcpy(&bits, element, traits.bytes);
  const int spare = traits.kind == NumberKind::signed_integer ? 64 - 8 * traits.bytes : 0;
  return static_cast<int64_t>(bits << spare) >> spare;
}

std::string format_element(DType dtype, const char* element) {
  const DTypeTraits& traits = traits_of(dtype);
  if (dtype == DType::boolean) return *element != 0 ? "True" : "False";
  if (!is_floating(dtype)) {
    const int64_t value = decode_integer(dtype, element);
    return traits.kind == NumberKind::signed_integer
               ? std::to_string(value)
               : std::to_string(static_cast<std::uint64_t>(value));
  }
  std::vector<double> numbers;
  decode_numbers(dtype, {element, static_cast<size_t>(traits.bytes)}, numbers);
  std::string first = format_real(numbers[0], traits.component);
  if (numbers.size() == 1) return first;
  const std::string second = format_real(numbers[1], traits.component);
  if (traits.kind != NumberKind::complex) return fmt::format("({}, {})", first, second);
  return fmt::format("{}{}{}j", first, second[0] == '-' ? "" : "+", second);
}

void apply_signs(DType dtype, std::span<char> elements, bool conjugate, bool negate) {
  const DTypeTraits& traits = traits_of(dtype);
  const bool is_complex = traits.kind == NumberKind::complex;
  if (negate && traits.bytes == 1 && traits.kind == NumberKind::real) {
    throw_cannot_run("a negated view of {} is not supported", traits.name);
  }
  for (size_t at = 0; at < elements.size(); at += traits.bytes) {
    char* element = &elements[at];
    if (is_floating(dtype)) {
      if (is_complex && negate) element[traits.bytes / 2 - 1] ^= '\x80';
      if (negate != (is_complex && conjugate)) element[traits.bytes - 1] ^= '\x80';
    } else if (negate) {
      const std::uint64_t negated = 0 - static_cast<std::uint64_t>(decode_integer(dtype, element));
      std::memcpy(element, &negated, traits.bytes);
    }
  }
}

}  // namespace shardkit
