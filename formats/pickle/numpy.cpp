#include "formats/pickle/numpy.hpp"

#include <algorithm>
#include <array>

#include "formats/pickle/access.hpp"
#include "lib/geometry/box.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::pickle {
namespace {

constexpr std::array<std::pair<std::string_view, DType>, 14> kNumpyTypeCodes = {{
    {"f8", DType::float64},
    {"f4", DType::float32},
    {"f2", DType::float16},
    {"i8", DType::int64},
    {"i4", DType::int32},
    {"i2", DType::int16},
    {"i1", DType::int8},
    {"u8", DType::uint64},
    {"u4", DType::uint32},
    {"u2", DType::uint16},
    {"u1", DType::uint8},
    {"b1", DType::boolean},
    {"c16", DType::complex128},
    {"c8", DType::complex64},
}};

// The positions in the tuples that NumPy pickles. kCount is how many items a tuple must have.
namespace dtype_state {
enum : size_t { kVersion, kByteOrder, kCount };
}
namespace scalar_args {
enum : size_t { kDType, kData, kCount };
}
namespace array_state {
enum : size_t { kVersion, kShape, kDType, kIsFortran, kData, kCount };
}
/// The arguments of _frombuffer, which protocol 5 uses.
namespace buffer_args {
enum : size_t { kData, kDType, kShape, kOrder, kCount };
}

std::optional<NumpyValue> make_numpy(Value dtype, Shape shape, bool is_fortran, Value data) {
  const std::string_view code = dtype.arguments(1)[0].text();
  const auto* known = std::find_if(kNumpyTypeCodes.begin(), kNumpyTypeCodes.end(),
                                   [&](const auto& row) { return row.first == code; });
  const std::optional<int64_t> count = checked_volume(shape);
  if (known == kNumpyTypeCodes.end() || !count || *count > limits::kIndexBytes) return std::nullopt;

  Shape strides = row_major_strides(is_fortran ? Shape(shape.rbegin(), shape.rend()) : shape);
  if (is_fortran) std::reverse(strides.begin(), strides.end());
  const Value byte_order =
      dtype.part(ObjectPart::state).sequence(dtype_state::kCount)[dtype_state::kByteOrder];
  return NumpyValue{.dtype = known->second,
                    .shape = std::move(shape),
                    .strides = std::move(strides),
                    .is_big_endian = byte_order.is_text(">"),
                    .data = data};
}

/// Throws Fault if the value is malformed.
std::optional<NumpyValue> read_numpy(Value value) {
  if (value.is_named("scalar")) {
    const Values& arguments = value.arguments(scalar_args::kCount);
    std::optional<NumpyValue> scalar = make_numpy(
        arguments[scalar_args::kDType], {}, /*is_fortran=*/false, arguments[scalar_args::kData]);
    if (scalar) scalar->is_scalar = true;
    return scalar;
  }
  if (value.is_named("_reconstruct") && value.arguments(1)[0].is_named("ndarray")) {
    const Values& state = value.part(ObjectPart::state).sequence(array_state::kCount);
    return make_numpy(state[array_state::kDType], to_shape(state[array_state::kShape]),
                      state[array_state::kIsFortran].integer() != 0, state[array_state::kData]);
  }
  if (value.is_named("_frombuffer")) {
    const Values& arguments = value.arguments(buffer_args::kCount);
    const Value order = arguments[buffer_args::kOrder];
    if (!order.is_text("C") && !order.is_text("F")) return std::nullopt;
    return make_numpy(arguments[buffer_args::kDType], to_shape(arguments[buffer_args::kShape]),
                      order.is_text("F"), arguments[buffer_args::kData]);
  }
  return std::nullopt;
}

/// The bytes of `data`; at most `most_bytes`.
std::optional<std::string> numpy_bytes(Value data, size_t most_bytes) {
  // Python 2 wrote bytes as a string.
  if (data.is(Kind::text)) return std::string(data.bytes().substr(0, most_bytes));
  const bool calls_type =
      data.is(Kind::call) && (data.is_named("bytes") || data.is_named("bytearray"));
  if (!calls_type) return as_bytes(data, most_bytes);
  if (data.arguments().empty()) return "";
  return as_bytes(data.arguments()[0], most_bytes);
}

}  // namespace

int64_t NumpyValue::data_bytes() const { return volume(shape) * element_bytes(dtype); }

std::optional<std::string> NumpyValue::elements() const {
  // One byte more than is due tells whether there are too many.
  std::optional<std::string> bytes = numpy_bytes(data, data_bytes() + 1);
  if (!bytes || std::ssize(*bytes) != data_bytes()) return std::nullopt;
  if (is_big_endian) {
    const int64_t width = element_bytes(traits_of(dtype).component);
    for (auto number = bytes->begin(); number != bytes->end(); number += width) {
      std::reverse(number, number + width);
    }
  }
  return bytes;
}

std::optional<NumpyValue> as_numpy(Value value) {
  if (!value.is(Kind::call) || !value.module().starts_with("numpy.")) return std::nullopt;
  try {
    return read_numpy(value);
  } catch (const Fault&) {
    return std::nullopt;
  }
}

}  // namespace shardkit::pickle
