#include "formats/rank_files/sha1.hpp"

#include <array>
#include <bit>
#include <cstdint>

#include "lib/base/text.hpp"

namespace shardkit::rank_files {
namespace {

constexpr size_t kSha1BlockBytes = 64;
using Sha1State = std::array<uint32_t, 5>;

/// The round's function of three words, plus its constant.
uint32_t sha1_round_term(size_t round, uint32_t b, uint32_t c, uint32_t d) {
  if (round < 20) return ((b & c) | (~b & d)) + 0x5a827999;
  if (round < 40) return (b ^ c ^ d) + 0x6ed9eba1;
  if (round < 60) return ((b & c) | (b & d) | (c & d)) + 0x8f1bbcdc;
  return (b ^ c ^ d) + 0xca62c1d6;
}

void add_sha1_block(Sha1State& state, std::string_view block) {
  std::array<uint32_t, 80> words{};
  for (size_t i = 0; i < kSha1BlockBytes; ++i) {
    words[i / 4] = words[i / 4] << 8 | static_cast<unsigned char>(block[i]);
  }
  for (size_t i = 16; i < words.size(); ++i) {
    words[i] = std::rotl(words[i - 3] ^ words[i - 8] ^ words[i - 14] ^ words[i - 16], 1);
  }
  Sha1State now = state;
  for (size_t round = 0; round < words.size(); ++round) {
    const uint32_t next = std::rotl(now[0], 5) + sha1_round_term(round, now[1], now[2], now[3]) +
                          now[4] + words[round];
    now = {next, now[0], std::rotl(now[1], 30), now[2], now[3]};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += now[i];
}

}  // namespace

std::string sha1_hex(std::string_view bytes) {
  std::string padded = std::string(bytes) + '\x80';
  while (padded.size() % kSha1BlockBytes != kSha1BlockBytes - sizeof(uint64_t)) padded += '\0';
  const uint64_t bits = uint64_t{8} * bytes.size();
  for (int shift = 56; shift >= 0; shift -= 8) padded += static_cast<char>(bits >> shift);

  Sha1State state{0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476, 0xc3d2e1f0};
  for (size_t at = 0; at < padded.size(); at += kSha1BlockBytes) {
    add_sha1_block(state, std::string_view(padded).substr(at, kSha1BlockBytes));
  }
  std::string hex;
  for (const uint32_t word : state) hex += fmt::format("{:08x}", word);
  return hex;
}

}  // namespace shardkit::rank_files
