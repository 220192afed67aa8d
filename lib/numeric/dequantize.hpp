/// From small floats and their scales to a castable type.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "lib/numeric/dtype.hpp"

namespace shardkit {

/// The float8 types that have a sign and a mantissa, which float8_e8m0fnu has not.
[[nodiscard]] bool is_signed_float8(DType dtype);

/// Multiplies float8 elements by a scale in float32, and rounds the product once.
class Float8Scaler {
 public:
  Float8Scaler(DType from, DType to);

  void scale(std::string_view elements, float factor, char* out) const;

 private:
  std::array<float, 256> values_{};
  DType to_;
};

/// MXFP4: a group is 32 float4 codes, two in a byte with the earlier in the low half, and has one
/// scale byte. A value is its code's times 2^(scale - 127), rounded once. That holds for a scale of
/// 255 too, which float8_e8m0fnu would take for a NaN.
class Mxfp4Decoder {
 public:
  static constexpr int64_t kGroupElements = 32;
  static constexpr int64_t kGroupBytes = 16;

  /// Which codes of some bytes are wanted.
  struct Codes {
    int64_t first = 0;
    int64_t count = 0;
    int64_t step = 1;
  };

  /// The decoder to a castable type.
  [[nodiscard]] static const Mxfp4Decoder& to(DType dtype);

  /// `packed` has an equal number of bytes for each of `scales`. Decodes `wanted` of each such
  /// part.
  void decode(std::string_view packed, std::string_view scales, Codes wanted, char* out) const;

 private:
  explicit Mxfp4Decoder(DType dtype);

  int64_t width_;
  std::string table_;  ///< An element for each scale and, within that, each code.
};

}  // namespace shardkit
