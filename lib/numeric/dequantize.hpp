/// Dequantising: multiplying small floats by their scales, to give a castable type.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "lib/numeric/cast.hpp"

namespace shardkit {

/// Whether `dtype` is a float8 type with a sign and a mantissa. float8_e8m0fnu has neither.
[[nodiscard]] bool is_signed_float8(DType dtype);

/// Multiplies float8 elements by their scales in float32, and rounds each product once.
class Float8Scaler {
 public:
  /// Elements that were taken at regular steps from a row, which is cut in blocks.
  struct Row {
    std::string_view elements;
    const double* factors = nullptr;  ///< One for each block, from the first element's on.
    int64_t block_size = 1;
    int64_t first = 0;  ///< The place of the first element in its block.
    int64_t step = 1;
  };

  Float8Scaler(DType from, DType to);

  /// Returns whether the rounding has made infinity of a finite product.
  [[nodiscard]] bool scale(const Row& row, char* out) const;

 private:
  std::array<float, 256> values_{};
  DType from_;
  DType to_;
};

/// MXFP4: a group is 32 float4 codes, two in a byte with the earlier in the low half, and has one
/// scale byte. A value is its code's number times 2^(scale - 127), rounded once. That holds for a
/// scale of 255 too, which float8_e8m0fnu would take for a NaN.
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

  /// Returns the decoder whose output has the castable `dtype`.
  [[nodiscard]] static const Mxfp4Decoder& to(DType dtype);

  /// `packed` holds equally many bytes for each of `scales`. Decodes the `wanted` codes of each
  /// scale's bytes.
  void decode(std::string_view packed, std::string_view scales, Codes wanted, char* out) const;

  /// Whether decode() has put an infinity into `decoded`, which no code and scale stand for.
  [[nodiscard]] bool has_overflowed(std::string_view scales, Codes wanted,
                                    const char* decoded) const;

 private:
  static constexpr int kScales = 256;

  explicit Mxfp4Decoder(DType dtype);

  DType dtype_;
  int64_t width_;
  int largest_safe_scale_ = kScales - 1;  ///< No code overflows under a scale up to this one.
  std::string table_;  ///< An element for each scale and, within that, each code.
};

}  // namespace shardkit
