#include "lib/read/coverage_ledger.hpp"

#include <algorithm>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"

namespace shardkit {
namespace {

/// The first span of a map that ends after `offset`.
template <class Spans>
auto first_span_past(Spans& spans, int64_t offset) {
  const auto next = spans.upper_bound(offset);
  return next != spans.begin() && std::prev(next)->second.end > offset ? std::prev(next) : next;
}

}  // namespace

/// A span cannot be cut without its bytes, so where those of two members overlap, one is lost. In a
/// team, no span therefore crosses the edge of a cell, which confines the loss to that cell.
int64_t CoverageLedger::cell_bytes(const Account& account) const {
  constexpr int64_t kMostCells = 32;
  constexpr int64_t kLeastCellBytes = 256 * kKiB;
  const int64_t length = account.data.bytes.length;
  return std::max(in_team_ ? ceil_div(length, kMostCells) : length, kLeastCellBytes);
}

std::vector<ByteRange> CoverageLedger::gaps_within(const Account& account, ByteRange range) {
  std::vector<ByteRange> gaps;
  int64_t at = range.offset;
  const int64_t end = range.offset + range.length;
  for (auto span = first_span_past(account.spans, at);
       span != account.spans.end() && span->first < end; ++span) {
    if (span->first > at) gaps.push_back({at, span->first - at});
    at = span->second.end;
  }
  if (at < end) gaps.push_back({at, end - at});
  return gaps;
}

/// The gaps within `range`, cut at the edges of cells.
std::vector<ByteRange> CoverageLedger::new_parts(const Account& account, ByteRange range) const {
  const int64_t cell = cell_bytes(account);
  std::vector<ByteRange> parts;
  for (ByteRange gap : gaps_within(account, range)) {
    while (gap.length > 0) {
      const int64_t length = std::min(gap.length, cell - gap.offset % cell);
      parts.push_back({gap.offset, length});
      gap = {gap.offset + length, gap.length - length};
    }
  }
  return parts;
}

CoverageLedger::Account& CoverageLedger::account_of(uint32_t record, const Checksummed& data) {
  Account& account = accounts_[record];
  account.data = data;
  return account;
}

/// The span lies in a gap, and within one cell.
void CoverageLedger::insert(Account& account, int64_t begin, Span span) {
  auto& spans = account.spans;
  const auto next = spans.lower_bound(begin);
  const auto previous = next == spans.begin() ? spans.end() : std::prev(next);
  const bool touches_previous = previous != spans.end() && previous->second.end == begin;
  const bool touches_next = next != spans.end() && next->first == span.end;
  if (span_count_ >= most_spans_ && !touches_previous && !touches_next) return;

  account.covered_bytes += span.end - begin;
  const int64_t cell = cell_bytes(account);
  if (touches_next && span.end % cell != 0) {
    span = {next->second.end, span.term ^ next->second.term};
    spans.erase(next);
    --span_count_;
  }
  if (touches_previous && begin % cell != 0) {
    previous->second = {span.end, span.term ^ previous->second.term};
  } else {
    spans.emplace(begin, span);
    ++span_count_;
  }
}

/// Puts the span in the place of those that it overlaps, if it has more bytes than they have.
void CoverageLedger::insert_if_longer(Account& account, int64_t begin, Span span) {
  const auto first = first_span_past(account.spans, begin);
  const auto last = account.spans.lower_bound(span.end);
  int64_t rival_bytes = 0;
  for (auto rival = first; rival != last; ++rival) rival_bytes += rival->second.end - rival->first;
  if (rival_bytes >= span.end - begin) return;
  account.covered_bytes -= rival_bytes;
  span_count_ -= std::distance(first, last);
  account.spans.erase(first, last);
  insert(account, begin, span);
}

std::optional<uint32_t> CoverageLedger::close_if_whole(uint32_t record) {
  const Account& account = accounts_.at(record);
  if (account.covered_bytes != account.data.bytes.length) return std::nullopt;
  uint32_t crc = 0;
  for (const auto& [begin, span] : account.spans) crc ^= span.term;
  span_count_ -= std::ssize(account.spans);
  accounts_.erase(record);
  return crc;
}

std::optional<uint32_t> CoverageLedger::add(uint32_t record, const Checksummed& data,
                                            int64_t offset, std::string_view bytes,
                                            KnownCrcs* known) {
  const auto span_of = [&](ByteRange part, KnownCrcs* learner) {
    const std::string_view some = bytes.substr(part.offset - offset, part.length);
    const uint32_t crc = learner != nullptr ? learner->learn(some) : crc_of(some);
    const int64_t end = part.offset + part.length;
    return Span{end, join_crcs(crc, 0, data.bytes.length - end)};
  };

  std::unique_lock lock(mutex_);
  const std::vector<ByteRange> parts =
      new_parts(account_of(record, data), {offset, std::ssize(bytes)});
  lock.unlock();
  std::vector<Span> spans;
  spans.reserve(parts.size());
  for (const ByteRange part : parts) spans.push_back(span_of(part, known));

  lock.lock();
  Account& account = account_of(record, data);
  for (size_t i = 0; i < parts.size(); ++i) {
    // Another thread may have counted some of the part meanwhile.
    for (const ByteRange gap : gaps_within(account, parts[i])) {
      const bool is_all = gap.length == parts[i].length;
      insert(account, gap.offset, is_all ? spans[i] : span_of(gap, nullptr));
    }
  }
  return close_if_whole(record);
}

std::vector<uint32_t> CoverageLedger::pool(Team& team) {
  std::vector<uint32_t> sound;
  if (!in_team_) return sound;
  span_count_ = 0;
  gather(team, std::exchange(accounts_, {}), [&](const Accounts& of_member) {
    for (const auto& [record, theirs] : of_member) {
      Account& account = account_of(record, theirs.data);
      for (const auto& [begin, span] : theirs.spans) insert_if_longer(account, begin, span);
      if (close_if_whole(record) == theirs.data.crc) sound.push_back(record);
    }
  });
  return sound;
}

std::vector<UnreadParts> CoverageLedger::unread_parts() const {
  std::vector<UnreadParts> unread;
  for (const auto& [record, account] : accounts_) {
    unread.push_back({record, account.data, gaps_within(account, {0, account.data.bytes.length})});
  }
  return unread;
}

void CoverageLedger::forget_if(const std::function<bool(uint32_t record)>& matches) {
  std::erase_if(accounts_, [&](const auto& item) { return matches(item.first); });
  span_count_ = 0;
  for (const auto& [record, account] : accounts_) span_count_ += std::ssize(account.spans);
}

}  // namespace shardkit
