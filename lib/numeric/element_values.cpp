#include "lib/numeric/element_values.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "lib/base/bytes.hpp"
#include "lib/base/json.hpp"
#include "lib/base/vectors.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/float_formats.hpp"
#include "shardkit/types.hpp"

namespace shardkit {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

/// A small float with a sign, subnormals and no special values.
struct Minifloat {
  int exponent_bits;
  int mantissa_bits;
  int bias;
};

constexpr Minifloat kE4M3fn{.exponent_bits = 4, .mantissa_bits = 3, .bias = 7};
constexpr Minifloat kE4M3fnuz{.exponent_bits = 4, .mantissa_bits = 3, .bias = 8};
constexpr Minifloat kE5M2fnuz{.exponent_bits = 5, .mantissa_bits = 2, .bias = 16};
constexpr Minifloat kE2M1fn{.exponent_bits = 2, .mantissa_bits = 1, .bias = 1};

double decode_minifloat(int bits, Minifloat format) {
  const auto [exponent_bits, mantissa_bits, bias] = format;
  const int mantissa = bits & ((1 << mantissa_bits) - 1);
  const int exponent = (bits >> mantissa_bits) & ((1 << exponent_bits) - 1);
  const double magnitude =
      exponent == 0 ? std::ldexp(mantissa, 1 - bias - mantissa_bits)
                    : std::ldexp(mantissa + (1 << mantissa_bits), exponent - bias - mantissa_bits);
  return (bits >> (exponent_bits + mantissa_bits)) != 0 ? -magnitude : magnitude;
}

double decode_float8(DType dtype, int bits) {
  switch (dtype) {
    case DType::float8_e4m3fn:
      return (bits & 0x7f) == 0x7f ? kNaN : decode_minifloat(bits, kE4M3fn);
    case DType::float8_e5m2:
      // This type is the upper byte of a float16.
      return float16_to_float(static_cast<std::uint16_t>(bits << 8));
    case DType::float8_e4m3fnuz: return bits == 0x80 ? kNaN : decode_minifloat(bits, kE4M3fnuz);
    case DType::float8_e5m2fnuz: return bits == 0x80 ? kNaN : decode_minifloat(bits, kE5M2fnuz);
    default:
      // float8_e8m0fnu is only an exponent.
      return bits == 0xff ? kNaN : std::ldexp(1.0, bits - 127);
  }
}

/// The value of each bit pattern of a float8 type.
const std::array<double, 256>& float8_table(DType dtype) {
  static constexpr std::array kTypes = {DType::float8_e4m3fn, DType::float8_e5m2,
                                        DType::float8_e4m3fnuz, DType::float8_e5m2fnuz,
                                        DType::float8_e8m0fnu};
  static const auto tables = [] {
    std::array<std::array<double, 256>, kTypes.size()> all{};
    for (size_t i = 0; i < kTypes.size(); ++i) {
      for (int bits = 0; bits < 256; ++bits) all[i][bits] = decode_float8(kTypes[i], bits);
    }
    return all;
  }();
  return tables.at(std::find(kTypes.begin(), kTypes.end(), dtype) - kTypes.begin());
}

template <class Format>
void decode_floats(const char* __restrict elements, size_t count, double* __restrict numbers) {
  using Bits = typename Format::Bits;
  for (size_t i = 0; i < count; ++i) {
    numbers[i] = Format::value(load<Bits>(elements + i * sizeof(Bits)));
  }
}

template <class Format>
bool are_finite_floats(std::string_view elements) {
  using Bits = typename Format::Bits;
  Bits largest = 0;
  for (size_t i = 0; i < elements.size() / sizeof(Bits); ++i) {
    const Bits magnitude = load<Bits>(&elements[i * sizeof(Bits)]) & Format::kMagnitude;
    largest = magnitude > largest ? magnitude : largest;
  }
  return largest < Format::kInfinity;
}

/// Whether no byte has the bits of `pattern` where `mask` has any.
bool lacks_pattern(std::string_view elements, std::uint8_t mask, std::uint8_t pattern) {
  std::uint8_t least = 1;
  for (const char byte : elements) {
    least = lesser(least, static_cast<std::uint8_t>((byte & mask) ^ pattern));
  }
  return least != 0;
}

void decode_float4(std::string_view elements, std::vector<double>& numbers) {
  numbers.clear();
  for (const char pair : elements) {
    numbers.push_back(decode_minifloat(pair & 0xf, kE2M1fn));
    numbers.push_back(decode_minifloat((pair >> 4) & 0xf, kE2M1fn));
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
  // As in Python, a whole number ends in ".0", unless it has an exponent or is "inf".
  const bool looks_like_integer = text.find_first_of(".en") == std::string::npos;
  return looks_like_integer ? text + ".0" : text;
}

std::string encode_float(DType dtype, const Json& value) {
  if (!value.is_number()) throw_invalid("a number");
  std::string exact;
  append(exact, value.get<double>());
  if (dtype == DType::float64) return exact;
  std::string element(element_bytes(dtype), '\0');
  const CastLosses losses = cast_elements(DType::float64, exact, dtype, element.data());
  if (losses.overflows + losses.underflows > 0) {
    throw_invalid("a number that {} can hold", dtype_name(dtype));
  }
  return element;
}

std::string encode_integer(DType dtype, const Json& value) {
  const std::optional<int64_t> number = as_whole_number(value);
  std::string element;
  append(element, number.value_or(0));
  element.resize(element_bytes(dtype));
  const bool is_unsigned = traits_of(dtype).kind == NumberKind::unsigned_integer;
  if (!number || decode_integer(dtype, element.data()) != *number || (is_unsigned && *number < 0)) {
    throw_invalid("a whole number that {} can hold", dtype_name(dtype));
  }
  return element;
}

}  // namespace

void decode_numbers(DType dtype, std::string_view elements, std::vector<double>& numbers) {
  if (!is_floating(dtype)) {
    decode_integers(dtype, elements, numbers);
    return;
  }
  const DType component = traits_of(dtype).component;
  if (component == DType::float4_e2m1fn_x2) return decode_float4(elements, numbers);
  numbers.resize(elements.size() / element_bytes(component));
  if (is_castable(component)) {
    with_float_format(component, [&](auto format) {
      run_kernel<decode_floats<decltype(format)>>(elements.data(), numbers.size(), numbers.data());
    });
    return;
  }
  const std::array<double, 256>& table = float8_table(component);
  for (size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = table[static_cast<std::uint8_t>(elements[i])];
  }
}

bool are_all_finite(DType dtype, std::string_view elements) {
  const auto lacks = [&](std::uint8_t mask, std::uint8_t pattern) {
    return run_kernel<lacks_pattern>(elements, mask, pattern);
  };
  const DType component = traits_of(dtype).component;
  if (is_castable(component)) {
    return with_float_format(component, [&](auto format) {
      return run_kernel<are_finite_floats<decltype(format)>>(elements);
    });
  }
  switch (component) {
    case DType::float8_e4m3fn: return lacks(0x7f, 0x7f);
    case DType::float8_e5m2: return lacks(0x7c, 0x7c);
    case DType::float8_e4m3fnuz:
    case DType::float8_e5m2fnuz: return lacks(0xff, 0x80);
    case DType::float8_e8m0fnu: return lacks(0xff, 0xff);
    default: return true;
  }
}

int64_t decode_integer(DType dtype, const char* element) {
  const DTypeTraits& traits = traits_of(dtype);
  std::uint64_t bits = 0;
  std::memcpy(&bits, element, traits.bytes);
  // Shifting up and back down extends the sign over the bits that the element does not fill.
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
      // A float's sign is the top bit of its last byte. A complex number ends in its imaginary
      // part, which negating and conjugating each flip.
      constexpr char kSignBit = '\x80';
      if (is_complex && negate) element[traits.bytes / 2 - 1] ^= kSignBit;
      if (negate != (is_complex && conjugate)) element[traits.bytes - 1] ^= kSignBit;
    } else if (negate) {
      const std::uint64_t negated = 0 - static_cast<std::uint64_t>(decode_integer(dtype, element));
      std::memcpy(element, &negated, traits.bytes);
    }
  }
}

std::optional<int64_t> as_whole_number(const Json& value) {
  if (value.is_number_unsigned() &&
      value.get<std::uint64_t>() > std::numeric_limits<int64_t>::max()) {
    return std::nullopt;
  }
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return std::nullopt;
  // From 2^53 up, the float may not be the number that was typed.
  constexpr double kFirstInexact = 0x1p53;
  const auto number = value.get<double>();
  if (number != std::trunc(number) || std::abs(number) >= kFirstInexact) return std::nullopt;
  return static_cast<int64_t>(number);
}

std::string encode_element(DType dtype, const Json& value) {
  if (is_castable(dtype)) return encode_float(dtype, value);
  if (is_floating(dtype) || is_quantized(dtype)) {
    throw_invalid("no value, since it is {}", dtype_name(dtype));
  }
  if (dtype != DType::boolean) return encode_integer(dtype, value);
  if (!value.is_boolean()) throw_invalid("true or false");
  return {static_cast<char>(value.get<bool>())};
}

void decode_elements(DType dtype, std::span<const std::byte> elements,
                     std::vector<double>& numbers) {
  if (std::ssize(elements) % element_bytes(dtype) != 0) {
    throw_cannot_run("{} bytes are no whole number of {} elements", elements.size(),
                     dtype_name(dtype));
  }
  decode_numbers(dtype, {reinterpret_cast<const char*>(elements.data()), elements.size()}, numbers);
}

std::string element_text(DType dtype, std::span<const std::byte> element) {
  if (std::ssize(element) != element_bytes(dtype)) {
    throw_cannot_run("{} bytes are not one {} element", element.size(), dtype_name(dtype));
  }
  return format_element(dtype, reinterpret_cast<const char*>(element.data()));
}

}  // namespace shardkit
