#include "lib/support/crc_fold.hpp"

#include <stdexcept>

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

}  // namespace

bool can_fold_for_crc() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
}

/// Multiplying a 128-bit lane by a power of x moves it one block on, where it is added to the data.
[[gnu::target("avx2,pclmul,vpclmulqdq")]] std::array<char, kFoldBytes> fold_for_crc(
    std::string_view bytes, uint32_t crc) {
  constexpr size_t kVectors = kFoldBytes / sizeof(__m256i);
  constexpr int64_t kLow = power_of_x(8 * kFoldBytes + 32);
  constexpr int64_t kHigh = power_of_x(8 * kFoldBytes - 32);
  // Which 64-bit halves of its two operands a multiplication takes.
  constexpr int kLowHalves = 0x00;
  constexpr int kHighHalves = 0x11;
  const __m256i factors = _mm256_set_epi64x(kHigh, kLow, kHigh, kLow);
  const auto* data = reinterpret_cast<const __m256i*>(bytes.data());
  __m256i sums[kVectors];
  for (size_t i = 0; i < kVectors; ++i) sums[i] = _mm256_loadu_si256(data + i);
  sums[0] ^= _mm256_set_epi64x(0, 0, 0, ~crc);
  for (size_t block = 1; block < bytes.size() / kFoldBytes; ++block) {
    for (size_t i = 0; i < kVectors; ++i) {
      sums[i] = _mm256_clmulepi64_epi128(sums[i], factors, kLowHalves) ^
                _mm256_clmulepi64_epi128(sums[i], factors, kHighHalves) ^
                _mm256_loadu_si256(data + block * kVectors + i);
    }
  }
  std::array<char, kFoldBytes> folded;
  for (size_t i = 0; i < kVectors; ++i) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(folded.data()) + i, sums[i]);
  }
  return folded;
}

#else

bool can_fold_for_crc() { return false; }

std::array<char, kFoldBytes> fold_for_crc(std::string_view /*bytes*/, uint32_t /*crc*/) {
  throw std::logic_error("this processor cannot fold");
}

#endif

}  // namespace shardkit
