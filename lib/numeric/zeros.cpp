#include "lib/numeric/zeros.hpp"

#include <array>
#include <cstring>

namespace shardkit {
namespace {

constexpr size_t kZeroBlockBytes = 64;
constexpr size_t kZeroWordBytes = sizeof(std::uint64_t);

/// The bits that are set in any word of the block that starts at `block`.
std::uint64_t bits_of_block(const char* block) {
  std::uint64_t bits = 0;
  for (size_t at = 0; at < kZeroBlockBytes; at += kZeroWordBytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, block + at, kZeroWordBytes);
    bits |= word;
  }
  return bits;
}

/// The bits of a word that a zero may have set.
std::uint64_t signs_of_zero(DType component) {
  switch (component) {
    case DType::float4_e2m1fn_x2: return 0x8888888888888888;
    // These have no negative zero.
    case DType::float8_e4m3fnuz:
    case DType::float8_e5m2fnuz:
    case DType::float8_e8m0fnu: return 0;
    default: break;
  }
  const int width = 8 * traits_of(component).bytes;
  std::uint64_t signs = 0;
  for (int bit = width - 1; bit < 64; bit += width) signs |= std::uint64_t{1} << bit;
  return signs;
}

}  // namespace

bool are_all_zeros(DType dtype, std::string_view elements) {
  const std::uint64_t magnitudes = ~signs_of_zero(traits_of(dtype).component);
  for (; elements.size() >= kZeroBlockBytes; elements.remove_prefix(kZeroBlockBytes)) {
    if ((bits_of_block(elements.data()) & magnitudes) != 0) return false;
  }
  std::array<char, kZeroBlockBytes> rest{};
  elements.copy(rest.data(), rest.size());
  return (bits_of_block(rest.data()) & magnitudes) == 0;
}

size_t count_leading_zero_bytes(std::string_view bytes) {
  size_t count = 0;
  while (count + kZeroBlockBytes <= bytes.size() && bits_of_block(bytes.data() + count) == 0) {
    count += kZeroBlockBytes;
  }
  while (count < bytes.size() && bytes[count] == 0) ++count;
  return count;
}

size_t count_trailing_zero_bytes(std::string_view bytes) {
  size_t rest = bytes.size();
  while (rest >= kZeroBlockBytes && bits_of_block(bytes.data() + rest - kZeroBlockBytes) == 0) {
    rest -= kZeroBlockBytes;
  }
  while (rest > 0 && bytes[rest - 1] == 0) --rest;
  return bytes.size() - rest;
}

}  // namespace shardkit
