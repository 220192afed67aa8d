#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "lib/base/crc.hpp"
#include "lib/state_dict/record.hpp"
#include "shardkit/resources.hpp"

namespace shardkit {

/// The parts of a record's data that no read has counted. Offsets count from the start of the data.
struct UnreadParts {
  uint32_t record = 0;
  Checksummed data;
  std::vector<ByteRange> gaps;
};

inline auto wire_fields(UnreadParts& parts) {
  return std::tie(parts.record, parts.data, parts.gaps);
}

/// Assembles the CRCs of records from reads that may overlap and leave gaps. Unlike a CrcLedger it
/// knows which bytes it has counted, and counts each once. Spans of counted bytes that touch become
/// one, so its size follows the number of gaps, and not that of the reads. In the end verify_rest()
/// reads only the gaps, such as padding and keys that were left out.
class CoverageLedger {
 public:
  /// Once the ledger has `most_spans`, it ignores the reads that touch none of them, and these stay
  /// gaps.
  CoverageLedger(int64_t most_spans, const Team& team)
      : most_spans_(most_spans), in_team_(team.size() > 1) {}

  /// Counts what is new of `bytes`, which lie at `offset` in the record's `data`. Returns the CRC
  /// of the data once all is counted, and then forgets the record. `known`, if given, learns the
  /// CRCs that this takes. May be called from any thread.
  std::optional<uint32_t> add(uint32_t record, const Checksummed& data, int64_t offset,
                              std::string_view bytes, KnownCrcs* known);

  /// Collective. Moves all that the members have counted to the leader. Returns to the leader the
  /// records that are now whole and have the right CRC.
  std::vector<uint32_t> pool(Team& team);

  /// Lists the gaps of each record that has been counted in part, in the order of their numbers.
  [[nodiscard]] std::vector<UnreadParts> unread_parts() const;

  void forget_if(const std::function<bool(uint32_t record)>& matches);

 private:
  struct Span {
    int64_t end = 0;
    uint32_t term = 0;  ///< What the span's bytes add to the CRC of the whole data.
  };
  struct Account {
    Checksummed data;
    int64_t covered_bytes = 0;
    std::map<int64_t, Span> spans;  ///< Keyed by first byte; none overlap.

    friend auto wire_fields(Account& account) {
      return std::tie(account.data, account.covered_bytes, account.spans);
    }
  };
  using Accounts = std::map<uint32_t, Account>;

  [[nodiscard]] int64_t cell_bytes(const Account& account) const;
  [[nodiscard]] static std::vector<ByteRange> gaps_within(const Account& account, ByteRange range);
  [[nodiscard]] std::vector<ByteRange> new_parts(const Account& account, ByteRange range) const;
  Account& account_of(uint32_t record, const Checksummed& data);
  void insert(Account& account, int64_t begin, Span span);
  void insert_if_longer(Account& account, int64_t begin, Span span);
  std::optional<uint32_t> close_if_whole(uint32_t record);

  int64_t most_spans_;
  bool in_team_;
  std::mutex mutex_;
  Accounts accounts_;
  int64_t span_count_ = 0;
};

}  // namespace shardkit
