#pragma once

#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "lib/base/runtime.hpp"

namespace shardkit {

/// Zip's CRC-32, continued from `crc`.
[[nodiscard]] uint32_t crc_of(std::string_view bytes, uint32_t crc = 0);

/// The CRC of two ranges in a row, from the CRC of each.
[[nodiscard]] uint32_t join_crcs(uint32_t first, uint32_t second, int64_t second_bytes);

/// Assembles the CRCs of ranges whose parts arrive in any order, from any thread or team member.
/// A CRC is linear: each part adds a term that depends only on how many bytes follow it.
class CrcLedger {
 public:
  struct Range {
    size_t id = 0;
    int64_t length = 0;
    uint32_t expected = 0;  ///< Carried along for the caller.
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

}  // namespace shardkit
