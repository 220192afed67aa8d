/// The operands that protocols 0 and 1 spell as a line of text. A malformed one throws Fault.
#pragma once

#include <string_view>

#include "formats/pickle/value.hpp"

namespace shardkit::pickle {

/// Parses the operand of INT or LONG: a bool, or an integer of any size.
[[nodiscard]] Value parse_text_integer(std::string_view line, Document& document);

/// Parses the operand of FLOAT.
[[nodiscard]] Value parse_text_float(std::string_view line);

/// Parses the operand of GET or PUT.
[[nodiscard]] uint32_t parse_text_slot(std::string_view line);

/// Parses the operand of UNICODE, which is in Python's raw-unicode-escape encoding.
[[nodiscard]] Value parse_escaped_unicode(std::string_view line, Document& document);

/// Parses the operand of STRING, which is the repr() of a str of Python 2.
[[nodiscard]] Value parse_quoted_string(std::string_view line, Document& document);

/// A str of Python 2 held text or raw data, such as a NumPy array's. torch.load decodes it as
/// UTF-8, so it is text if it can be, and else bytes.
[[nodiscard]] Value python2_string(std::string_view bytes);

/// Whether `bytes` are UTF-8, with lone surrogates allowed.
[[nodiscard, gnu::noinline, gnu::cold]] bool is_utf8_with_surrogates(std::string_view bytes);

/// Whether Python decodes `bytes` as a pickled str. An index has millions of strings, nearly all in
/// ASCII, so that is tested first, a word at a time.
[[nodiscard]] inline bool is_pickled_text(std::string_view bytes) {
  constexpr std::uint64_t kHighBits = 0x8080808080808080;
  constexpr size_t kWordBytes = sizeof kHighBits;
  std::uint64_t bits = 0;
  if (bytes.size() >= kWordBytes) {
    bits = load<std::uint64_t>(&bytes[bytes.size() - kWordBytes]);
    for (size_t at = 0; at + kWordBytes < bytes.size(); at += kWordBytes) {
      bits |= load<std::uint64_t>(&bytes[at]);
    }
  } else {
    for (const char byte : bytes) bits |= static_cast<unsigned char>(byte);
  }
  return (bits & kHighBits) == 0 || is_utf8_with_surrogates(bytes);
}

/// Appends a character as UTF-8. A lone surrogate is encoded like any other code point, as Python's
/// pickler does it.
void append_code_point(std::string& out, uint32_t code);

}  // namespace shardkit::pickle
