#include "lib/base/crc_fold.hpp"

#include <cstring>
#include <stdexcept>

#include "lib/base/bytes.hpp"
#include "lib/base/vectors.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardkit {

#ifdef __x86_64__
namespace {

/// x^power modulo the CRC's polynomial, bit-reflected and shifted as the multiplication needs it.
constexpr int64_t power_of_x(size_t power) {
  constexpr uint32_t kPolynomial = 0xedb88320;
  uint32_t value = 0x80000000;
  for (size_t i = 0; i < power; ++i) value = (value >> 1) ^ ((value & 1) != 0 ? kPolynomial : 0);
  return int64_t{value} << 1;
}

// Multiplying a 128-bit lane by a power of x moves it one block on, where it is added to the data.
constexpr int64_t kLow = power_of_x(8 * kFoldBytes + 32);
constexpr int64_t kHigh = power_of_x(8 * kFoldBytes - 32);
// Which 64-bit halves of its two operands a multiplication takes.
constexpr int kLowHalves = 0x00;
constexpr int kHighHalves = 0x11;

struct Avx2Sum {
  __m256i bits;

  [[gnu::target("avx2,pclmul,vpclmulqdq")]] void fold_in(const char* data) {
    const __m256i factors = _mm256_set_epi64x(kHigh, kLow, kHigh, kLow);
    bits = _mm256_clmulepi64_epi128(bits, factors, kLowHalves) ^
           _mm256_clmulepi64_epi128(bits, factors, kHighHalves) ^
           _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data));
  }
};

struct Avx512Sum {
  __m512i bits;

  [[gnu::target("avx512f,pclmul,vpclmulqdq")]] void fold_in(const char* data) {
    const __m512i factors = _mm512_set4_epi64(kHigh, kLow, kHigh, kLow);
    bits = _mm512_clmulepi64_epi128(bits, factors, kLowHalves) ^
           _mm512_clmulepi64_epi128(bits, factors, kHighHalves) ^ _mm512_loadu_si512(data);
  }
};

/// `block` is the first one at the start, and the result at the end.
template <class Sum>
void fold_blocks(std::string_view rest, std::array<char, kFoldBytes>& block) {
  std::array<Sum, kFoldBytes / sizeof(Sum)> sums;
  std::memcpy(sums.data(), block.data(), kFoldBytes);
  for (size_t at = 0; at < rest.size(); at += kFoldBytes) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i].fold_in(&rest[at + i * sizeof(Sum)]);
  }
  std::memcpy(block.data(), sums.data(), kFoldBytes);
}

[[gnu::target("avx2,pclmul,vpclmulqdq"), gnu::flatten]] void fold_on_avx2(
    std::string_view rest, std::array<char, kFoldBytes>& block) {
  fold_blocks<Avx2Sum>(rest, block);
}

[[gnu::target("avx512f,pclmul,vpclmulqdq"), gnu::flatten]] void fold_on_avx512(
    std::string_view rest, std::array<char, kFoldBytes>& block) {
  fold_blocks<Avx512Sum>(rest, block);
}

}  // namespace

bool can_fold_for_crc() {
  return vector_unit() >= VectorUnit::avx2 && __builtin_cpu_supports("vpclmulqdq");
}

std::array<char, kFoldBytes> fold_for_crc(std::string_view bytes, uint32_t crc) {
  auto block = load<std::array<char, kFoldBytes>>(bytes.data());
  store(block.data(), load<uint32_t>(block.data()) ^ ~crc);
  if (vector_unit() == VectorUnit::avx512) {
    fold_on_avx512(bytes.substr(kFoldBytes), block);
  } else {
    fold_on_avx2(bytes.substr(kFoldBytes), block);
  }
  return block;
}

#else

bool can_fold_for_crc() { return false; }

std::array<char, kFoldBytes> fold_for_crc(std::string_view /*bytes*/, uint32_t /*crc*/) {
  throw std::logic_error("this processor cannot fold");
}

#endif

}  // namespace shardkit
