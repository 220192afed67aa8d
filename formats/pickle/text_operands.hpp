/// The operands that protocols 0 and 1 spell as a line of text. A malformed one throws Fault.
#pragma once

#include <string_view>

#include "formats/pickle/value.hpp"

namespace shardkit::pickle {

/// Of INT or LONG: a bool, or an integer of any size.
[[nodiscard]] Value parse_text_integer(std::string_view line, Document& document);

/// Of FLOAT.
[[nodiscard]] Value parse_text_float(std::string_view line);

/// Of GET or PUT.
[[nodiscard]] uint32_t parse_text_slot(std::string_view line);

/// Of UNICODE, which is in Python's raw-unicode-escape encoding.
[[nodiscard]] Value parse_escaped_unicode(std::string_view line, Document& document);

/// Of STRING, which is the repr() of a str of Python 2.
[[nodiscard]] Value parse_quoted_string(std::string_view line, Document& document);

/// A str of Python 2 held text or raw data, such as a NumPy array's. torch.load decodes it as
/// UTF-8, so it is text if it can be, and else bytes.
[[nodiscard]] Value python2_string(std::string_view bytes);

}  // namespace shardkit::pickle
