#include "lib/numeric/encode.hpp"

#include <cmath>
#include <limits>

#include "lib/base/bytes.hpp"
#include "lib/base/json.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/decode.hpp"

namespace shardkit {
namespace {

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

}  // namespace shardkit
