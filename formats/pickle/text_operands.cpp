#include "formats/pickle/text_operands.hpp"

#include <charconv>
#include <optional>

#include "lib/base/text.hpp"

namespace shardkit::pickle {
namespace {

[[noreturn]] void throw_bad_operand(std::string_view line, std::string_view wanted) {
  throw_damage("the pickle has {} where {} belongs", quote(shorten(line, 40)), wanted);
}

/// All of `digits` as a number.
uint32_t parse_unsigned(std::string_view digits, int base, std::string_view wanted) {
  uint32_t number = 0;
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, number, base);
  if (error != std::errc() || stop != end) throw_bad_operand(digits, wanted);
  return number;
}

/// Sets the little-endian number in `bytes` to `bytes * factor + carry`.
void multiply_and_add(std::string& bytes, unsigned factor, unsigned carry) {
  for (char& byte : bytes) {
    carry += static_cast<unsigned char>(byte) * factor;
    byte = static_cast<char>(carry & 0xff);
    carry >>= 8;
  }
}

/// The shortest little-endian two's complement of a decimal number, as LONG1 holds it.
std::string twos_complement_of(std::string_view number) {
  // Python itself refuses longer numbers, since the conversion takes quadratic time.
  constexpr size_t kMostDigits = 4300;
  const bool is_negative = number.starts_with('-');
  const std::string_view digits = number.substr(is_negative ? 1 : 0);
  if (digits.empty() || digits.size() > kMostDigits ||
      digits.find_first_not_of("0123456789") != std::string_view::npos) {
    throw_bad_operand(number, "an integer");
  }
  std::string bytes(digits.size() / 2 + 2, '\0');
  for (const char digit : digits) multiply_and_add(bytes, 10, digit - '0');
  if (is_negative) {
    for (char& byte : bytes) byte = static_cast<char>(~byte);
    multiply_and_add(bytes, 1, 1);
  }
  // The last byte can go if it only repeats the sign of the byte before it.
  while (bytes.size() > 1) {
    const bool has_sign_bit = (bytes[bytes.size() - 2] & 0x80) != 0;
    if (bytes.back() != (has_sign_bit ? '\xff' : '\0')) break;
    bytes.pop_back();
  }
  return bytes;
}

/// The byte that an escape stands for. Its backslash has been taken already.
char take_escaped_byte(ByteReader& input) {
  switch (const char letter = input.take<char>()) {
    case 'n': return '\n';
    case 'r': return '\r';
    case 't': return '\t';
    case 'x': return static_cast<char>(parse_unsigned(input.take(2), 16, "a byte"));
    default: return letter;
  }
}

}  // namespace

void append_code_point(std::string& out, uint32_t code) {
  if (code < 0x80) {
    out += static_cast<char>(code);
    return;
  }
  int continuations = 1;
  if (code >= 0x800) continuations = 2;
  if (code >= 0x10000) continuations = 3;
  // The lead byte starts with as many ones as the character has bytes.
  const uint32_t lead = (0xff80U >> continuations) & 0xff;
  out += static_cast<char>(lead | (code >> (6 * continuations)));
  for (int i = continuations - 1; i >= 0; --i) {
    out += static_cast<char>(0x80 | ((code >> (6 * i)) & 0x3f));
  }
}

Value parse_text_integer(std::string_view line, Document& document) {
  if (line == "00") return {Kind::boolean, int64_t{0}};
  if (line == "01") return {Kind::boolean, int64_t{1}};
  if (line.ends_with('L')) line.remove_suffix(1);
  if (const std::optional<int64_t> number = parse_integer(line)) return integer(*number);
  return {Kind::big_integer, document.keep(twos_complement_of(line))};
}

Value parse_text_float(std::string_view line) {
  double number = 0;
  const char* end = line.data() + line.size();
  const auto [stop, error] = std::from_chars(line.data(), end, number);
  if (error != std::errc() || stop != end) throw_bad_operand(line, "a float");
  return Value(number);
}

uint32_t parse_text_slot(std::string_view line) { return parse_unsigned(line, 10, "a memo slot"); }

Value parse_escaped_unicode(std::string_view line, Document& document) {
  constexpr uint32_t kLastCodePoint = 0x10ffff;
  ByteReader input(line, "a string of the pickle");
  std::string text;
  while (!input.done()) {
    uint32_t code = input.take<std::uint8_t>();
    if (code == '\\' && (input.rest().starts_with('u') || input.rest().starts_with('U'))) {
      const size_t digit_count = input.take<char>() == 'u' ? 4 : 8;
      code = parse_unsigned(input.take(digit_count), 16, "a character");
      if (code > kLastCodePoint) throw_bad_operand(line, "a string");
    }
    append_code_point(text, code);
  }
  return {Kind::text, document.keep(std::move(text))};
}

Value parse_quoted_string(std::string_view line, Document& document) {
  const bool is_quoted =
      line.size() >= 2 && line.front() == line.back() && (line[0] == '\'' || line[0] == '"');
  if (!is_quoted) throw_bad_operand(line, "a quoted string");
  ByteReader input(line.substr(1, line.size() - 2), "a string of the pickle");
  std::string bytes;
  while (!input.done()) {
    const char letter = input.take<char>();
    bytes += letter == '\\' ? take_escaped_byte(input) : letter;
  }
  return python2_string(document.keep(std::move(bytes)));
}

Value python2_string(std::string_view bytes) {
  return {is_utf8(bytes) ? Kind::text : Kind::bytes, bytes};
}

bool is_utf8_with_surrogates(std::string_view bytes) {
  constexpr size_t kSurrogateBytes = 3;
  const auto is_within = [&](size_t at, int least) {
    const int byte = at < bytes.size() ? static_cast<unsigned char>(bytes[at]) : 0;
    return byte >= least && byte <= 0xbf;
  };
  size_t begin = 0;
  for (size_t at = bytes.find('\xed'); at != std::string_view::npos;
       at = bytes.find('\xed', at + 1)) {
    if (!is_within(at + 1, 0xa0) || !is_within(at + 2, 0x80)) continue;
    if (!is_utf8(bytes.substr(begin, at - begin))) return false;
    begin = at + kSurrogateBytes;
  }
  return is_utf8(bytes.substr(begin));
}

}  // namespace shardkit::pickle
