/// The plain values that describe what a checkpoint holds.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardkit {

/// PyTorch's element types, under PyTorch's names. Later releases may add more at the end.
enum class DType : std::uint8_t {
  float64,
  float32,
  float16,
  bfloat16,
  int64,
  int32,
  int16,
  int8,
  uint64,
  uint32,
  uint16,
  uint8,
  boolean,
  complex128,
  complex64,
  complex32,
  bcomplex32,
  float8_e4m3fn,
  float8_e5m2,
  float8_e4m3fnuz,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  float4_e2m1fn_x2,
  qint8,
  quint8,
  qint32,
  bits8,
  bits16,
  bits1x8,
  bits2x4,
  bits4x2,
};

/// The name without `torch.`, such as "bfloat16" or "bool".
[[nodiscard]] std::string_view dtype_name(DType dtype);

[[nodiscard]] std::int64_t element_bytes(DType dtype);

/// One number a dim, outermost first. A scalar has none.
using Shape = std::vector<std::int64_t>;

/// The elements from `offsets` up to, but not including, `offsets + sizes`.
struct Box {
  Shape offsets;
  Shape sizes;

  friend bool operator==(const Box&, const Box&) = default;
};

/// A tensor, or a non-tensor value (an object), for which `dtype` and `shape` mean nothing.
struct EntryInfo {
  std::string key;
  bool is_tensor = true;
  DType dtype = DType::uint8;
  Shape shape;

  friend bool operator==(const EntryInfo&, const EntryInfo&) = default;
};

}  // namespace shardkit
