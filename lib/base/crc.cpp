#include "lib/base/crc.hpp"

#include <libdeflate.h>

#include <algorithm>
#include <array>

#include "lib/base/crc_folding.hpp"
#include "lib/base/gather.hpp"

namespace shardkit {
namespace {

/// The product of two polynomials, modulo the CRC's.
constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (int bit = 0; bit < 32; ++bit, a <<= 1) {
    product ^= b & (0U - (a >> 31));
    b = (b >> 1) ^ (kCrcPolynomial & (0U - (b & 1)));
  }
  return product;
}

/// The factors that move a CRC on by a number of bytes, indexed by the place and the value of each
/// byte of that number. zlib multiplies once for each bit of the length, which is too slow for runs
/// of a few pages.
const std::array<std::array<uint32_t, 256>, sizeof(int64_t)>& shift_factors() {
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, sizeof(int64_t)> made{};
    uint32_t step = kCrcOne >> 8;
    for (std::array<uint32_t, 256>& table : made) {
      table[0] = kCrcOne;
      for (size_t i = 1; i < table.size(); ++i) table[i] = multiply(table[i - 1], step);
      step = multiply(table.back(), step);
    }
    return made;
  }();
  return tables;
}

}  // namespace

uint32_t crc_of(std::string_view bytes, uint32_t crc) {
  crc = fold_into_crc(bytes, crc);
  return bytes.empty() ? crc : libdeflate_crc32(crc, bytes.data(), bytes.size());
}

uint32_t join_crcs(uint32_t first, uint32_t second, int64_t second_bytes) {
  if (first == 0) return second;
  for (size_t place = 0; second_bytes > 0; ++place, second_bytes >>= 8) {
    const uint32_t factor = shift_factors()[place][second_bytes & 0xff];
    if (factor != kCrcOne) first = multiply(first, factor);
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
