/// The plain values that describe what a checkpoint holds, and its elements as numbers or text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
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

/// What an entry is to the job that saved it.
enum class EntryRole : std::uint8_t {
  unknown,
  weight,
  buffer,           ///< A tensor of the model that is not trained.
  scale,            ///< The scale of a quantized weight.
  optimizer_state,  ///< A tensor that an optimizer keeps for a parameter.
  counter,          ///< A scalar tensor of an optimizer, or any that is an integer.
  per_rank_state,   ///< State that belongs to the rank that its key names.
  setting,          ///< Any other object.
  training_state,   ///< A tensor of a scheduler or a loss scaler, a loss, or the like.
};

/// The enumerator's own name, such as "optimizer_state".
[[nodiscard]] std::string_view to_string(EntryRole role);

/// A tensor, or a non-tensor value (an object), for which `dtype` and `shape` mean nothing.
struct EntryInfo {
  std::string key;
  bool is_tensor = true;
  DType dtype = DType::uint8;
  Shape shape;

  friend bool operator==(const EntryInfo&, const EntryInfo&) = default;
};

/// The reverse of dtype_name().
[[nodiscard]] std::optional<DType> find_dtype(std::string_view name);

/// Whether the dtype can hold fractions, and so perhaps NaN.
[[nodiscard]] bool is_floating(DType dtype);

/// Replaces `numbers` with those of `elements`: one each, or two for a complex element or a pair of
/// float4. A quantized element gives its stored integer, and a 64-bit integer may be rounded.
void decode_elements(DType dtype, std::span<const std::byte> elements,
                     std::vector<double>& numbers);

/// One element as Python would print it, with the fewest digits that give it back.
[[nodiscard]] std::string element_text(DType dtype, std::span<const std::byte> element);

}  // namespace shardkit
