#include "lib/base/crc.hpp"

#include <libdeflate.h>

#include <array>

#include "lib/base/crc_fold.hpp"
#include "lib/base/gather.hpp"

namespace shardkit {
namespace {

/// The polynomial 1, with its bits in the CRC's order.
constexpr uint32_t kOne = 0x80000000;

/// The product of two polynomials, modulo the CRC's.
constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  constexpr uint32_t kPolynomial = 0xedb88320;
  uint32_t product = 0;
  for (int bit = 0; bit < 32; ++bit, a <<= 1) {
    product ^= b & (0U - (a >> 31));
    b = (b >> 1) ^ (kPolynomial & (0U - (b & 1)));
  }
  return product;
}

/// By the place and the value of a byte of a length: the factor that moves a CRC so many bytes on.
/// zlib multiplies once for each bit of the length, which is too slow for runs of a few pages.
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

}  // namespace shardkit
