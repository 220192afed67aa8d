#include "lib/read/known_crcs.hpp"

#include <algorithm>

#include "lib/base/crc.hpp"

namespace shardkit {

uint32_t KnownCrcs::learn(std::string_view bytes) {
  // recall() can use only the pieces that lie wholly in its range, so pieces are kept small.
  constexpr size_t kPieceBytes = 64 << 10;
  // For a piece shorter than this, joining its CRC is no quicker than computing it again.
  constexpr size_t kLeastBytes = 4 << 10;
  uint32_t crc = 0;
  for (size_t done = 0; done < bytes.size(); done += kPieceBytes) {
    const std::string_view piece = bytes.substr(done, kPieceBytes);
    if (piece.size() < kLeastBytes) return crc_of(piece, crc);
    sorted_ = sorted_ && (pieces_.empty() || std::less()(pieces_.back().begin, piece.data()));
    pieces_.push_back({piece.data(), piece.data() + piece.size(), crc_of(piece)});
    crc = join_crcs(crc, pieces_.back().crc, std::ssize(piece));
  }
  return crc;
}

uint32_t KnownCrcs::recall(std::string_view bytes) {
  const std::less<const char*> before;
  if (!sorted_) {
    std::sort(pieces_.begin(), pieces_.end(),
              [&](const Piece& a, const Piece& b) { return before(a.begin, b.begin); });
    sorted_ = true;
  }
  const char* at = bytes.data();
  const char* const end = at + bytes.size();
  uint32_t crc = 0;
  auto piece = std::partition_point(pieces_.begin(), pieces_.end(),
                                    [&](const Piece& other) { return before(other.begin, at); });
  for (; piece != pieces_.end() && !before(end, piece->end); ++piece) {
    crc = join_crcs(crc_of({at, piece->begin}, crc), piece->crc, piece->end - piece->begin);
    at = piece->end;
  }
  return crc_of({at, end}, crc);
}

}  // namespace shardkit
