#include "lib/numeric/dtype.hpp"

#include <array>

namespace shardkit {
namespace {

constexpr DTypeTraits simple(DType dtype, std::string_view name, int bytes, NumberKind kind) {
  return {dtype, name, bytes, kind, dtype};
}

/// An element that holds two numbers of the type `component`.
constexpr DTypeTraits paired(DType dtype, std::string_view name, int bytes, NumberKind kind,
                             DType component) {
  return {.dtype = dtype,
          .name = name,
          .bytes = bytes,
          .kind = kind,
          .component = component,
          .components = 2};
}

constexpr NumberKind kReal = NumberKind::real;
constexpr NumberKind kSigned = NumberKind::signed_integer;
constexpr NumberKind kUnsigned = NumberKind::unsigned_integer;

constexpr std::array kDTypes = {
    simple(DType::float64, "float64", 8, kReal),
    simple(DType::float32, "float32", 4, kReal),
    simple(DType::float16, "float16", 2, kReal),
    simple(DType::bfloat16, "bfloat16", 2, kReal),
    simple(DType::int64, "int64", 8, kSigned),
    simple(DType::int32, "int32", 4, kSigned),
    simple(DType::int16, "int16", 2, kSigned),
    simple(DType::int8, "int8", 1, kSigned),
    simple(DType::uint64, "uint64", 8, kUnsigned),
    simple(DType::uint32, "uint32", 4, kUnsigned),
    simple(DType::uint16, "uint16", 2, kUnsigned),
    simple(DType::uint8, "uint8", 1, kUnsigned),
    simple(DType::boolean, "bool", 1, kUnsigned),
    paired(DType::complex128, "complex128", 16, NumberKind::complex, DType::float64),
    paired(DType::complex64, "complex64", 8, NumberKind::complex, DType::float32),
    paired(DType::complex32, "complex32", 4, NumberKind::complex, DType::float16),
    paired(DType::bcomplex32, "bcomplex32", 4, NumberKind::complex, DType::bfloat16),
    simple(DType::float8_e4m3fn, "float8_e4m3fn", 1, kReal),
    simple(DType::float8_e5m2, "float8_e5m2", 1, kReal),
    simple(DType::float8_e4m3fnuz, "float8_e4m3fnuz", 1, kReal),
    simple(DType::float8_e5m2fnuz, "float8_e5m2fnuz", 1, kReal),
    simple(DType::float8_e8m0fnu, "float8_e8m0fnu", 1, kReal),
    paired(DType::float4_e2m1fn_x2, "float4_e2m1fn_x2", 1, kReal, DType::float4_e2m1fn_x2),
    simple(DType::qint8, "qint8", 1, kSigned),
    simple(DType::quint8, "quint8", 1, kUnsigned),
    simple(DType::qint32, "qint32", 4, kSigned),
    simple(DType::bits8, "bits8", 1, kUnsigned),
    simple(DType::bits16, "bits16", 2, kUnsigned),
    simple(DType::bits1x8, "bits1x8", 1, kUnsigned),
    simple(DType::bits2x4, "bits2x4", 1, kUnsigned),
    simple(DType::bits4x2, "bits4x2", 1, kUnsigned),
};

// traits_of() indexes the table, so it must be in the order of the enum.
static_assert([] {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (static_cast<size_t>(kDTypes[i].dtype) != i) return false;
  }
  return true;
}());

}  // namespace

const DTypeTraits& traits_of(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)); }

std::string_view dtype_name(DType dtype) { return traits_of(dtype).name; }

int64_t element_bytes(DType dtype) { return traits_of(dtype).bytes; }

std::optional<DType> find_dtype(std::string_view name) {
  for (const DTypeTraits& traits : kDTypes) {
    if (traits.name == name) return traits.dtype;
  }
  return std::nullopt;
}

bool is_quantized(DType dtype) {
  return dtype == DType::qint8 || dtype == DType::quint8 || dtype == DType::qint32;
}

bool is_floating(DType dtype) {
  return traits_of(dtype).kind == NumberKind::real || traits_of(dtype).kind == NumberKind::complex;
}

}  // namespace shardkit
