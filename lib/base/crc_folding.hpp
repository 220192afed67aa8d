/// Quicker ways to the CRC-32 of long ranges than that of libdeflate 1.14, which only multiplies in
/// vectors of 128 bits.
///
/// Each way folds the bytes into a few that leave the same remainder, and gives those to
/// libdeflate.
#pragma once

#include <cstdint>
#include <string_view>

namespace shardkit {

/// The CRC's polynomial and the polynomial 1, with their bits in the CRC's order.
constexpr std::uint32_t kCrcPolynomial = 0xedb88320;
constexpr std::uint32_t kCrcOne = 0x80000000;

/// Takes as much off the front of `bytes` as is worth folding on this processor, which may be
/// nothing, and returns `crc` continued over it.
[[nodiscard]] std::uint32_t fold_into_crc(std::string_view& bytes, std::uint32_t crc);

}  // namespace shardkit
