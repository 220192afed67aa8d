#pragma once

#include <array>
#include <string_view>

#include "lib/base/errors.hpp"

namespace shardkit {

constexpr size_t kFoldBytes = 256;
constexpr uint32_t kCrcBeforeFolded = 0xffffffff;

/// Whether this processor multiplies without carries in vectors of 256 bits or more, as
/// fold_for_crc() does.
[[nodiscard]] bool can_fold_for_crc();

/// Reduces `bytes`, a non-zero multiple of kFoldBytes, to one block. The CRC-32 of that block,
/// continued from kCrcBeforeFolded, equals that of `bytes` continued from `crc`.
///
/// libdeflate 1.14 uses only 128-bit vectors, and is several times slower.
[[nodiscard]] std::array<char, kFoldBytes> fold_for_crc(std::string_view bytes, uint32_t crc);

}  // namespace shardkit
