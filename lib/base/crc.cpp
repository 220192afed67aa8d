#include "lib/base/crc.hpp"

#include <libdeflate.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>

#include "lib/base/bytes.hpp"
#include "lib/base/gather.hpp"
#include "lib/base/vectors.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardkit {
namespace {

/// The CRC's polynomial and the polynomial 1, with their bits in the CRC's order.
constexpr uint32_t kPolynomial = 0xedb88320;
constexpr uint32_t kOne = 0x80000000;

constexpr size_t kFoldBytes = 256;
constexpr uint32_t kCrcBeforeFolded = 0xffffffff;

#ifdef __x86_64__

/// x^power modulo the CRC's polynomial, bit-reflected and shifted as the multiplication needs it.
constexpr int64_t power_of_x(size_t power) {
  uint32_t value = kOne;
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

/// Folds `rest` into `block`, which holds the first block on entry and the result on return.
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

/// Whether this processor multiplies without carries in vectors of 256 bits or more, as
/// fold_for_crc() does.
bool can_fold_for_crc() {
  return vector_unit() >= VectorUnit::avx2 && __builtin_cpu_supports("vpclmulqdq");
}

/// Reduces `bytes`, a non-zero multiple of kFoldBytes, to one block. The CRC-32 of that block,
/// continued from kCrcBeforeFolded, equals that of `bytes` continued from `crc`.
///
/// libdeflate 1.14 uses only 128-bit vectors, and is several times slower.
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

/// The product of two polynomials, modulo the CRC's.
constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (int bit = 0; bit < 32; ++bit, a <<= 1) {
    product ^= b & (0U - (a >> 31));
    b = (b >> 1) ^ (kPolynomial & (0U - (b & 1)));
  }
  return product;
}

/// The factors that move a CRC on by a number of bytes, indexed by the place and the value of each
/// byte of that number. zlib multiplies once for each bit of the length, which is too slow for runs
/// of a few pages.
const std::array<std::array<uint32_t, 256>, sizeof(int64_t)>& shift_factors() {
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, sizeof(int64_t)> made{};
    uint32_t step = kOne >> 8;
    for (std::array<uint32_t, 256>& table : made) {
      table[0] = kOne;
      for (size_t i = 1; i < table.size(); ++i) table[i] = multiply(table[i - 1], step);
      step = multiply(table.back(), step);
    }
    return made;
  }();
  return tables;
}

}  // namespace

uint32_t crc_of(std::string_view bytes, uint32_t crc) {
  static const bool can_fold = can_fold_for_crc();
  constexpr size_t kLeastWorthFolding = 4 * kFoldBytes;
  if (can_fold && bytes.size() >= kLeastWorthFolding) {
    const size_t whole = bytes.size() / kFoldBytes * kFoldBytes;
    const std::array<char, kFoldBytes> folded = fold_for_crc(bytes.substr(0, whole), crc);
    crc = libdeflate_crc32(kCrcBeforeFolded, folded.data(), folded.size());
    bytes.remove_prefix(whole);
  }
  return bytes.empty() ? crc : libdeflate_crc32(crc, bytes.data(), bytes.size());
}

uint32_t join_crcs(uint32_t first, uint32_t second, int64_t second_bytes) {
  if (first == 0) return second;
  for (size_t place = 0; second_bytes > 0; ++place, second_bytes >>= 8) {
    const uint32_t factor = shift_factors()[place][second_bytes & 0xff];
    if (factor != kOne) first = multiply(first, factor);
  }
  return first ^ second;
}

std::optional<uint32_t> CrcLedger::add(const Range& range, ByteRange part, uint32_t crc) {
  if (part.length == range.length) return crc;
  const uint32_t term = join_crcs(crc, 0, range.length - part.offset - part.length);
  const std::optional<Sum> whole = merge({.range = range, .covered = part.length, .crc = term});
  return whole ? std::optional(whole->crc) : std::nullopt;
}

std::optional<CrcLedger::Sum> CrcLedger::merge(const Sum& part) {
  const std::lock_guard lock(mutex_);
  Sum& sum = open_[part.range.id];
  sum = {.range = part.range, .covered = sum.covered + part.covered, .crc = sum.crc ^ part.crc};
  if (sum.covered != sum.range.length) return std::nullopt;
  const Sum whole = sum;
  open_.erase(part.range.id);
  return whole;
}

std::vector<CrcLedger::Sum> CrcLedger::pool(Team& team) {
  std::vector<Sum> mine;
  for (const auto& [id, sum] : open_) mine.push_back(sum);
  open_.clear();
  std::vector<Sum> completed;
  gather(team, std::move(mine), [&](const std::vector<Sum>& parts) {
    for (const Sum& part : parts) {
      if (const std::optional<Sum> whole = merge(part)) completed.push_back(*whole);
    }
  });
  open_.clear();
  return completed;
}

uint32_t KnownCrcs::learn(std::string_view bytes) {
  // recall() can use only the segments that lie wholly in its range, so segments are kept small.
  constexpr size_t kSegmentBytes = 64 << 10;
  // For a segment shorter than this, joining its CRC is no quicker than computing it again.
  constexpr size_t kLeastBytes = 4 << 10;
  uint32_t crc = 0;
  for (size_t done = 0; done < bytes.size(); done += kSegmentBytes) {
    const std::string_view segment = bytes.substr(done, kSegmentBytes);
    if (segment.size() < kLeastBytes) return crc_of(segment, crc);
    sorted_ = sorted_ && (segments_.empty() || std::less()(segments_.back().begin, segment.data()));
    segments_.push_back({segment.data(), segment.data() + segment.size(), crc_of(segment)});
    crc = join_crcs(crc, segments_.back().crc, std::ssize(segment));
  }
  return crc;
}

uint32_t KnownCrcs::recall(std::string_view bytes) {
  const std::less<const char*> before;
  if (!sorted_) {
    std::sort(segments_.begin(), segments_.end(),
              [&](const Segment& a, const Segment& b) { return before(a.begin, b.begin); });
    sorted_ = true;
  }
  const char* at = bytes.data();
  const char* const end = at + bytes.size();
  uint32_t crc = 0;
  auto segment =
      std::partition_point(segments_.begin(), segments_.end(),
                           [&](const Segment& other) { return before(other.begin, at); });
  for (; segment != segments_.end() && !before(end, segment->end); ++segment) {
    crc = join_crcs(crc_of({at, segment->begin}, crc), segment->crc, segment->end - segment->begin);
    at = segment->end;
  }
  return crc_of({at, end}, crc);
}

}  // namespace shardkit
