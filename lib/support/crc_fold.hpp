#pragma once

#include <array>
#include <string_view>

#include "lib/support/errors.hpp"

namespace shardkit {

constexpr size_t kFoldBytes = 256;

/// Whether this processor multiplies without carries in 256-bit vectors, as fold_for_crc() does.
[[nodiscard]] bool can_fold_for_crc();

/// Reduces `bytes`, a non-zero multiple of kFoldBytes, to a block whose CRC-32 continued from
/// 0xffffffff is theirs continued from `crc`. libdeflate 1.14 and ISA-L 2.30 use 128-bit vectors on
/// processors without AVX-512, and are then half as quick as this.
[[nodiscard]] std::array<char, kFoldBytes> fold_for_crc(std::string_view bytes, uint32_t crc);

}  // namespace shardkit
