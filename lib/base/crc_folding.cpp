#include "lib/base/crc_folding.hpp"

#include <libdeflate.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "lib/base/bytes.hpp"
#include "lib/base/crc.hpp"
#include "lib/base/vectors.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardkit {

#ifdef __x86_64__

namespace {

/// Folded bytes already hold the CRC that they continue, and this one adds nothing to them.
constexpr uint32_t kCrcBeforeFolded = 0xffffffff;

/// x^power modulo the CRC's polynomial, bit-reflected and shifted as the multiplication needs it.
constexpr int64_t power_of_x(size_t power) {
  uint32_t value = kCrcOne;
  for (size_t i = 0; i < power; ++i) value = (value >> 1) ^ ((value & 1) != 0 ? kCrcPolynomial : 0);
  return int64_t{value} << 1;
}

// Which 64-bit halves of its two operands a multiplication takes.
constexpr int kLowHalves = 0x00;
constexpr int kHighHalves = 0x11;

// Multiplying a 128-bit lane by a power of x moves it one block on, where it is added to the data.

struct SseSum {
  static constexpr size_t kBlockBytes = 96;
  __m128i bits;

  [[gnu::target("avx2,pclmul")]] void fold_in(const char* data, int64_t low, int64_t high) {
    const __m128i factors = _mm_set_epi64x(high, low);
    bits = _mm_clmulepi64_si128(bits, factors, kLowHalves) ^
           _mm_clmulepi64_si128(bits, factors, kHighHalves) ^
           _mm_loadu_si128(reinterpret_cast<const __m128i*>(data));
  }
};

struct Avx2Sum {
  static constexpr size_t kBlockBytes = 256;
  __m256i bits;

  [[gnu::target("avx2,pclmul,vpclmulqdq")]] void fold_in(const char* data, int64_t low,
                                                         int64_t high) {
    const __m256i factors = _mm256_set_epi64x(high, low, high, low);
    bits = _mm256_clmulepi64_epi128(bits, factors, kLowHalves) ^
           _mm256_clmulepi64_epi128(bits, factors, kHighHalves) ^
           _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data));
  }
};

struct Avx512Sum {
  static constexpr size_t kBlockBytes = 256;
  __m512i bits;

  [[gnu::target("avx512f,pclmul,vpclmulqdq")]] void fold_in(const char* data, int64_t low,
                                                            int64_t high) {
    const __m512i factors = _mm512_set4_epi64(high, low, high, low);
    bits = _mm512_clmulepi64_epi128(bits, factors, kLowHalves) ^
           _mm512_clmulepi64_epi128(bits, factors, kHighHalves) ^ _mm512_loadu_si512(data);
  }
};

/// Folds blocks into one by multiplying without carries.
template <class Sum>
class ProductFolder {
 public:
  static constexpr size_t kBlockBytes = Sum::kBlockBytes;

  ProductFolder(const char* first_block, uint32_t crc) {
    auto block = load<Block>(first_block);
    store(block.data(), load<uint32_t>(block.data()) ^ ~crc);
    std::memcpy(sums_.data(), block.data(), kBlockBytes);
  }

  void fold_in(const char* block) {
    constexpr int64_t kLow = power_of_x(8 * kBlockBytes + 32);
    constexpr int64_t kHigh = power_of_x(8 * kBlockBytes - 32);
    for (size_t i = 0; i < sums_.size(); ++i) {
      sums_[i].fold_in(block + i * sizeof(Sum), kLow, kHigh);
    }
  }

  [[nodiscard]] uint32_t crc() const {
    Block block;
    std::memcpy(block.data(), sums_.data(), kBlockBytes);
    return libdeflate_crc32(kCrcBeforeFolded, block.data(), block.size());
  }

 private:
  using Block = std::array<char, kBlockBytes>;

  std::array<Sum, kBlockBytes / sizeof(Sum)> sums_;
};

template <class Sum>
uint32_t fold_by_products(std::string_view& bytes, uint32_t crc) {
  constexpr size_t kBlockBytes = Sum::kBlockBytes;
  if (bytes.size() < 4 * kBlockBytes) return crc;
  const std::string_view whole = bytes.substr(0, bytes.size() / kBlockBytes * kBlockBytes);
  bytes.remove_prefix(whole.size());
  ProductFolder<Sum> folder(whole.data(), crc);
  for (size_t at = kBlockBytes; at < whole.size(); at += kBlockBytes) folder.fold_in(&whole[at]);
  return folder.crc();
}

/// Long division by y^300 + y^155 + y^117 + y^89 + 1, where y is a shift by 8 bytes. That is a
/// multiple of the CRC's polynomial, and has so few terms that a step takes only four additions.
class SparseDivider {
 public:
  static constexpr size_t kShiftBytes = 8;
  static constexpr size_t kRemainderBytes = 300 * kShiftBytes;
  static constexpr size_t kBlockBytes = 128;
  static constexpr size_t kMostBlocks = 96;

  /// The CRC is added to the first bytes, by way of the term that reaches furthest back.
  explicit SparseDivider(uint32_t crc) {
    std::memset(window_.data(), 0, kRemainderBytes);
    store(window_.data(), ~crc);
  }

  /// Finds the quotient's block `number`, counted from the latest slide().
  void divide(size_t number, const char* block) {
    subtract(block, number * kBlockBytes, kBlockBytes, quotient() + number * kBlockBytes);
  }

  /// Makes room for kMostBlocks more, after `count` blocks.
  void slide(size_t count) {
    std::memmove(window_.data(), &window_[count * kBlockBytes], kRemainderBytes);
  }

  /// Returns the CRC of the dividend, which ends in the kRemainderBytes at `last`. Requires a
  /// slide() after the latest block.
  [[nodiscard]] uint32_t finish(const char* last) {
    std::memset(quotient(), 0, kRemainderBytes);
    char* const remainder = quotient() + kRemainderBytes;
    subtract(last, 0, kRemainderBytes, remainder);
    return libdeflate_crc32(kCrcBeforeFolded, remainder, kRemainderBytes);
  }

 private:
  static_assert(kMostBlocks * kBlockBytes >= 2 * kRemainderBytes);

  char* quotient() { return &window_[kRemainderBytes]; }

  /// Subtracts the earlier quotient times the divisor's lower terms from `count` of the dividend's
  /// `bytes`, which lie `offset` past the latest slide().
  [[gnu::target("avx2")]] void subtract(const char* bytes, size_t offset, size_t count, char* out) {
#pragma GCC unroll 4
    for (size_t at = 0; at < count; at += sizeof(__m256i)) {
      __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + at));
      for (const size_t power : {0, 89, 117, 155}) {
        bits ^= _mm256_loadu_si256(
            reinterpret_cast<const __m256i*>(&window_[offset + at + power * kShiftBytes]));
      }
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + at), bits);
    }
  }

  /// The latest kRemainderBytes of the quotient, and then room for its next blocks.
  alignas(64) std::array<char, kRemainderBytes + kMostBlocks * kBlockBytes> window_;
};

/// A processor that multiplies only 128 bits at a time has its other units idle meanwhile. So they
/// divide the first part of the bytes while it folds the second.
[[gnu::target("avx2,pclmul"), gnu::flatten]] uint32_t fold_and_divide(std::string_view& bytes,
                                                                      uint32_t crc) {
  using Folder = ProductFolder<SseSum>;
  constexpr size_t kLeastWorthDividing = 6 * SparseDivider::kRemainderBytes;
  if (bytes.size() < kLeastWorthDividing) return crc;
  const size_t steps = (bytes.size() - SparseDivider::kRemainderBytes - Folder::kBlockBytes) /
                       (SparseDivider::kBlockBytes + Folder::kBlockBytes);
  const char* divided = bytes.data();
  const char* folded =
      divided + steps * SparseDivider::kBlockBytes + SparseDivider::kRemainderBytes;
  const size_t folded_bytes = (steps + 1) * Folder::kBlockBytes;
  bytes.remove_prefix(folded - divided + folded_bytes);

  SparseDivider divider(crc);
  Folder folder(folded, /*crc=*/0);
  for (size_t done = 0; done < steps; done += SparseDivider::kMostBlocks) {
    const size_t count = std::min(SparseDivider::kMostBlocks, steps - done);
    for (size_t i = 0; i < count; ++i) {
      divider.divide(i, divided);
      divided += SparseDivider::kBlockBytes;
      folded += Folder::kBlockBytes;
      folder.fold_in(folded);
    }
    divider.slide(count);
  }
  return join_crcs(divider.finish(divided), folder.crc(), static_cast<int64_t>(folded_bytes));
}

[[gnu::target("avx2,pclmul,vpclmulqdq"), gnu::flatten]] uint32_t fold_on_avx2(
    std::string_view& bytes, uint32_t crc) {
  return fold_by_products<Avx2Sum>(bytes, crc);
}

[[gnu::target("avx512f,pclmul,vpclmulqdq"), gnu::flatten]] uint32_t fold_on_avx512(
    std::string_view& bytes, uint32_t crc) {
  return fold_by_products<Avx512Sum>(bytes, crc);
}

}  // namespace

uint32_t fold_into_crc(std::string_view& bytes, uint32_t crc) {
  const VectorUnit unit = vector_unit();
  if (unit == VectorUnit::baseline) return crc;
  if (!__builtin_cpu_supports("vpclmulqdq")) return fold_and_divide(bytes, crc);
  return unit == VectorUnit::avx512 ? fold_on_avx512(bytes, crc) : fold_on_avx2(bytes, crc);
}

#else

uint32_t fold_into_crc(std::string_view& /*bytes*/, uint32_t crc) { return crc; }

#endif

}  // namespace shardkit
