/// Adding up tensors in float64, and rounding the result once.
#pragma once

#include <span>
#include <string_view>

#include "lib/numeric/dtype.hpp"

namespace shardkit {

enum class Rounding : std::uint8_t {
  to_nearest,
  /// For a float32 that will be cast to 16 bits. Its last bit is set if anything was cut off, so
  /// that the cast rounds as if it saw the exact number.
  for_later_cast,
};

/// One running sum for each element of a block. Every dtype must be castable, and each call covers
/// all of the sums.
class WeightedSum {
 public:
  static constexpr int64_t kBytesPerNumber = sizeof(double);
  static constexpr size_t kMostTerms = 4;

  struct Term {
    const char* numbers = nullptr;
    double weight = 0;
  };

  /// `room` stores the sums, and already holds some unless `is_empty`. It need not be aligned.
  WeightedSum(std::span<char> room, bool is_empty) : room_(room), is_empty_(is_empty) {}

  /// Adds up to kMostTerms terms of one dtype, in their order and in one pass.
  void add(DType dtype, std::span<const Term> terms);

  /// Writes the sums to `out` as `dtype`. Requires at least one add().
  void round_to(DType dtype, Rounding rounding, char* out) const;

  /// Whether round_to() has made infinity of a finite sum.
  [[nodiscard]] bool has_overflowed(DType dtype, const char* rounded) const;

 private:
  std::span<char> room_;
  bool is_empty_;
};

}  // namespace shardkit
