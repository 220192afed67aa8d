#include "lib/read/coverage_ledger.hpp"

#include <algorithm>

#include "lib/base/crc.hpp"
#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"

namespace shardkit {
namespace {

/// The first piece of a map that ends after `offset`.
template <class Pieces>
auto first_piece_past(Pieces& pieces, int64_t offset) {
  const auto next = pieces.upper_bound(offset);
  return next != pieces.begin() && std::prev(next)->second.end > offset ? std::prev(next) : next;
}

}  // namespace

/// A piece cannot be cut without its bytes, so where those of two members overlap, one is lost. In
/// a team, no piece therefore crosses the edge of a cell, which confines the loss to that cell.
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
  for (auto piece = first_piece_past(account.pieces, at);
       piece != account.pieces.end() && piece->first < end; ++piece) {
    if (piece->first > at) gaps.push_back({at, piece->first - at});
    at = piece->second.end;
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

/// The piece lies in a gap, and within one cell.
void CoverageLedger::insert(Account& account, int64_t begin, Piece piece) {
  auto& pieces = account.pieces;
  const auto next = pieces.lower_bound(begin);
  const auto previous = next == pieces.begin() ? pieces.end() : std::prev(next);
  const bool touches_previous = previous != pieces.end() && previous->second.end == begin;
  const bool touches_next = next != pieces.end() && next->first == piece.end;
  if (piece_count_ >= most_pieces_ && !touches_previous && !touches_next) return;

  account.covered_bytes += piece.end - begin;
  const int64_t cell = cell_bytes(account);
  if (touches_next && piece.end % cell != 0) {
    piece = {next->second.end, piece.term ^ next->second.term};
    pieces.erase(next);
    --piece_count_;
  }
  if (touches_previous && begin % cell != 0) {
    previous->second = {piece.end, piece.term ^ previous->second.term};
  } else {
    pieces.emplace(begin, piece);
    ++piece_count_;
  }
}

/// Puts the piece in the place of those that it overlaps, if it has more bytes than they have.
void CoverageLedger::insert_if_longer(Account& account, int64_t begin, Piece piece) {
  const auto first = first_piece_past(account.pieces, begin);
  const auto last = account.pieces.lower_bound(piece.end);
  int64_t rival_bytes = 0;
  for (auto rival = first; rival != last; ++rival) rival_bytes += rival->second.end - rival->first;
  if (rival_bytes >= piece.end - begin) return;
  account.covered_bytes -= rival_bytes;
  piece_count_ -= std::distance(first, last);
  account.pieces.erase(first, last);
  insert(account, begin, piece);
}

std::optional<uint32_t> CoverageLedger::close_if_whole(uint32_t record) {
  const Account& account = accounts_.at(record);
  if (account.covered_bytes != account.data.bytes.length) return std::nullopt;
  uint32_t crc = 0;
  for (const auto& [begin, piece] : account.pieces) crc ^= piece.term;
  piece_count_ -= std::ssize(account.pieces);
  accounts_.erase(record);
  return crc;
}

std::optional<uint32_t> CoverageLedger::add(uint32_t record, const Checksummed& data,
                                            int64_t offset, std::string_view bytes,
                                            KnownCrcs* known) {
  const auto piece_of = [&](ByteRange part, KnownCrcs* learner) {
    const std::string_view some = bytes.substr(part.offset - offset, part.length);
    const uint32_t crc = learner != nullptr ? learner->learn(some) : crc_of(some);
    const int64_t end = part.offset + part.length;
    return Piece{end, join_crcs(crc, 0, data.bytes.length - end)};
  };

  std::unique_lock lock(mutex_);
  const std::vector<ByteRange> parts =
      new_parts(account_of(record, data), {offset, std::ssize(bytes)});
  lock.unlock();
  std::vector<Piece> pieces;
  pieces.reserve(parts.size());
  for (const ByteRange part : parts) pieces.push_back(piece_of(part, known));

  lock.lock();
  Account& account = account_of(record, data);
  for (size_t i = 0; i < parts.size(); ++i) {
    // Another thread may have counted some of the part meanwhile.
    for (const ByteRange gap : gaps_within(account, parts[i])) {
      const bool is_all = gap.length == parts[i].length;
      insert(account, gap.offset, is_all ? pieces[i] : piece_of(gap, nullptr));
    }
  }
  return close_if_whole(record);
}

std::vector<uint32_t> CoverageLedger::pool(Team& team) {
  std::vector<uint32_t> sound;
  if (!in_team_) return sound;
  piece_count_ = 0;
  gather(team, std::exchange(accounts_, {}), [&](const Accounts& of_member) {
    for (const auto& [record, theirs] : of_member) {
      Account& account = account_of(record, theirs.data);
      for (const auto& [begin, piece] : theirs.pieces) insert_if_longer(account, begin, piece);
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
  piece_count_ = 0;
  for (const auto& [record, account] : accounts_) piece_count_ += std::ssize(account.pieces);
}

}  // namespace shardkit
