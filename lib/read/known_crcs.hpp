#pragma once

#include <string_view>
#include <vector>

#include "lib/base/errors.hpp"

namespace shardkit {

/// Remembers the CRCs that were taken of a buffer as it was filled. A target's CRC is then made
/// from the very numbers that checked the source, without a second look at the bytes.
class KnownCrcs {
 public:
  /// The CRC of `bytes`, which must stay as they are until clear().
  uint32_t learn(std::string_view bytes);

  /// The CRC of any bytes, using what is known of them.
  uint32_t recall(std::string_view bytes);

  void clear() { pieces_.clear(); }

 private:
  struct Piece {
    const char* begin = nullptr;
    const char* end = nullptr;
    uint32_t crc = 0;
  };

  std::vector<Piece> pieces_;
  bool sorted_ = true;
};

}  // namespace shardkit
