/// CRC-32, and ways to assemble it from parts.
///
/// A CRC is linear: each part of a range adds a term that depends only on how many bytes follow it.
/// So parts add up in any order, no thread waits for another, and MPI ranks exchange only sums.
#pragma once

#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "lib/base/errors.hpp"
#include "lib/base/runtime.hpp"

namespace shardkit {

/// Zip's CRC-32, continued from `crc`.
[[nodiscard]] uint32_t crc_of(std::string_view bytes, uint32_t crc = 0);

/// The CRC of two ranges in a row, from the CRC of each.
[[nodiscard]] uint32_t join_crcs(uint32_t first, uint32_t second, int64_t second_bytes);

/// Assembles the CRCs of ranges whose parts arrive in any order, from any thread or team member.
class CrcLedger {
 public:
  struct Range {
    size_t id = 0;
    int64_t length = 0;
    uint32_t expected = 0;  ///< The CRC that the file records. The ledger only hands it back.
  };
  struct Sum {
    Range range;
    int64_t covered = 0;
    uint32_t crc = 0;
  };

  /// Returns the range's CRC once its parts add up to its length. Parts must not overlap.
  std::optional<uint32_t> add(const Range& range, ByteRange part, uint32_t crc);

  /// Collective. Gives the leader the ranges that only the members' parts together complete.
  std::vector<Sum> pool(Team& team);

 private:
  std::optional<Sum> merge(const Sum& part);

  std::mutex mutex_;
  std::unordered_map<size_t, Sum> open_;
};

/// Remembers the CRCs that were taken of a buffer as it was filled. A target's CRC is then made
/// from the very numbers that checked the source, without a second look at the bytes.
class KnownCrcs {
 public:
  /// Computes and remembers the CRC of `bytes`, which must stay as they are until clear().
  uint32_t learn(std::string_view bytes);

  /// Returns the CRC of `bytes`, and computes only what learn() has not seen.
  uint32_t recall(std::string_view bytes);

  void clear() { segments_.clear(); }

 private:
  struct Segment {
    const char* begin = nullptr;
    const char* end = nullptr;
    uint32_t crc = 0;
  };

  std::vector<Segment> segments_;
  bool sorted_ = true;
};

}  // namespace shardkit
