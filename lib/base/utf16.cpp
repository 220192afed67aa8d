#include "lib/base/utf16.hpp"

namespace shardkit {
namespace {

void append_code_point(std::string& text, char32_t point) {
  if (point < 0x80) {
    text += static_cast<char>(point);
    return;
  }
  int following_bytes = 1;
  if (point >= 0x800) ++following_bytes;
  if (point >= 0x10000) ++following_bytes;
  // The first byte starts with a one for each byte of the character.
  text += static_cast<char>((0xff80U >> following_bytes) | (point >> (6 * following_bytes)));
  while (following_bytes-- > 0) {
    text += static_cast<char>(0x80U | ((point >> (6 * following_bytes)) & 0x3fU));
  }
}

}  // namespace

bool starts_as_utf16(std::string_view bytes) {
  return bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
}

std::string utf16_to_utf8(std::string_view bytes) {
  const size_t high_byte = bytes.starts_with("\xfe\xff") ? 0 : 1;
  const auto unit_at = [&](size_t offset) -> char32_t {
    if (offset + 2 > bytes.size()) return 0;
    return static_cast<unsigned char>(bytes[offset + high_byte]) * 0x100U +
           static_cast<unsigned char>(bytes[offset + 1 - high_byte]);
  };
  const auto is_first_half = [](char32_t unit) { return unit >= 0xd800 && unit < 0xdc00; };
  const auto is_second_half = [](char32_t unit) { return unit >= 0xdc00 && unit < 0xe000; };
  std::string text;
  for (size_t offset = 2; offset + 2 <= bytes.size(); offset += 2) {
    char32_t point = unit_at(offset);
    if (is_first_half(point) && is_second_half(unit_at(offset + 2))) {
      offset += 2;
      point = 0x10000 + (point - 0xd800) * 0x400 + (unit_at(offset) - 0xdc00);
    } else if (is_first_half(point) || is_second_half(point)) {
      point = 0xfffd;
    }
    append_code_point(text, point);
  }
  return text;
}

}  // namespace shardkit
