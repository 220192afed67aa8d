/// Looking sixteen codes up in a small table at once, which x86 and ARM do by shuffling bytes.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "lib/base/bytes.hpp"

namespace shardkit {

using ByteVector [[gnu::vector_size(16)]] = std::uint8_t;
using WordVector [[gnu::vector_size(16)]] = std::uint16_t;

/// a[0], b[0], a[1], b[1], and so on.
inline std::array<ByteVector, 2> interleave_bytes(ByteVector a, ByteVector b) {
  return {
      __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23),
      __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)};
}

/// Sixteen words of 16 bits, of which each has one byte in `low` and the other in `high`.
struct SplitWords {
  ByteVector low;
  ByteVector high;

  /// Reads words that lie end to end.
  static SplitWords split(const char* words) {
    const auto a = load<ByteVector>(words);
    const auto b = load<ByteVector>(words + sizeof a);
    return {
        __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30),
        __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31)};
  }

  [[nodiscard]] std::array<WordVector, 2> joined() const {
    const auto [first, second] = interleave_bytes(low, high);
    return {std::bit_cast<WordVector>(first), std::bit_cast<WordVector>(second)};
  }

  /// The word at each of `places`, which are below 16.
  [[nodiscard]] SplitWords at(ByteVector places) const {
    return {shuffled(low, places), shuffled(high, places)};
  }

 private:
  static ByteVector shuffled(ByteVector bytes, ByteVector places) {
#ifdef __clang__
    // Clang has no builtin for places that are known only at run time.
    ByteVector found{};
    for (size_t i = 0; i < sizeof found; ++i) found[i] = bytes[places[i]];
    return found;
#else
    return __builtin_shuffle(bytes, places);
#endif
  }
};

}  // namespace shardkit
