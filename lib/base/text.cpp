#include "lib/base/text.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

namespace shardkit {
namespace {

bool is_utf8_continuation(int byte) { return (byte & 0xc0) == 0x80; }

/// The length of the valid UTF-8 character that `text` starts with, or 0.
size_t utf8_length(std::string_view text) {
  const auto byte = [&](size_t i) {
    return i < text.size() ? static_cast<unsigned char>(text[i]) : 0;
  };
  const int lead = byte(0);
  if (lead < 0x80) return text.empty() ? 0 : 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  size_t length = 2;
  if (lead >= 0xe0) length = 3;
  if (lead >= 0xf0) length = 4;
  for (size_t i = 1; i < length; ++i) {
    if (!is_utf8_continuation(byte(i))) return 0;
  }
  const bool overlong = (lead == 0xe0 && byte(1) < 0xa0) || (lead == 0xf0 && byte(1) < 0x90);
  const bool surrogate = lead == 0xed && byte(1) > 0x9f;
  const bool beyond_unicode = lead == 0xf4 && byte(1) > 0x8f;
  return overlong || surrogate || beyond_unicode ? 0 : length;
}

/// `character` is one valid UTF-8 character.
char32_t code_point_of(std::string_view character) {
  const auto lead = static_cast<unsigned char>(character[0]);
  if (character.size() == 1) return lead;
  char32_t code = lead & (0x7f >> character.size());
  for (const char byte : character.substr(1)) code = (code << 6) | (byte & 0x3f);
  return code;
}

/// Whether a terminal acts on the character, or reorders the text around it.
bool drives_terminal(char32_t code) {
  const bool is_control = code < 0x20 || (code >= 0x7f && code < 0xa0);
  const bool is_direction_mark = code == 0x61c || code == 0x200e || code == 0x200f;
  const bool is_embedding_or_override = code >= 0x202a && code <= 0x202e;
  const bool is_isolate = code >= 0x2066 && code <= 0x2069;
  return is_control || is_direction_mark || is_embedding_or_override || is_isolate;
}

bool is_printable_character(std::string_view character) {
  const char32_t code = code_point_of(character);
  const bool xml_forbids = code == 0xfffe || code == 0xffff;
  return !drives_terminal(code) && !xml_forbids;
}

std::string escaped_byte(unsigned char byte) {
  if (byte == '\n') return "\\n";
  if (byte == '\t') return "\\t";
  return fmt::format("\\x{:02x}", byte);
}

/// The decimals that show `amount`, once it is rounded, with at least three digits.
int decimals_for_three_digits(double amount) {
  if (amount < 9.995) return 2;
  if (amount < 99.95) return 1;
  return 0;
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const size_t length = utf8_length(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view kMark = "\xef\xbb\xbf";
  return text.starts_with(kMark) ? text.substr(kMark.size()) : text;
}

std::string_view without_outer_blanks(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const auto lead = static_cast<unsigned char>(text[0]);
    const size_t length = utf8_length(text);
    if (length > 0 && is_printable_character(text.substr(0, length))) {
      out += text.substr(0, length);
      text.remove_prefix(length);
      continue;
    }
    out += escaped_byte(lead);
    text.remove_prefix(1);
  }
  return out;
}

std::string printable_json(std::string json) {
  // JSON has escaped the controls below the space already, apart from those that lay it out.
  const auto is_plain = [](char byte) { return static_cast<unsigned char>(byte) < 0x7f; };
  if (std::all_of(json.begin(), json.end(), is_plain)) return json;
  std::string out;
  std::string_view rest = json;
  while (!rest.empty()) {
    const size_t length = utf8_length(rest);
    const std::string_view character = rest.substr(0, std::max<size_t>(length, 1));
    if (length > 0 && !is_plain(rest[0]) && drives_terminal(code_point_of(character))) {
      out += fmt::format("\\u{:04x}", static_cast<std::uint32_t>(code_point_of(character)));
    } else {
      out += character;
    }
    rest.remove_prefix(character.size());
  }
  return out;
}

std::string quote(std::string_view text) { return fmt::format("'{}'", printable(text)); }

std::string shorten(std::string_view text, size_t most_bytes) {
  if (text.size() <= most_bytes) return std::string(text);
  constexpr std::string_view kEllipsis = "...";
  size_t end = most_bytes - kEllipsis.size();
  while (end > 0 && is_utf8_continuation(text[end])) --end;
  return std::string(text.substr(0, end)).append(kEllipsis);
}

std::string lower_case(std::string_view text) {
  std::string out(text);
  for (char& letter : out) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return out;
}

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  // An amount that would be rounded to 1024 is shown in the next unit.
  for (; amount >= 1023.5; ++unit) amount /= 1024;
  return fmt::format("{:.{}f} {}", amount, decimals_for_three_digits(amount), kUnits[unit]);
}

std::string format_count(int64_t count) {
  std::string digits = std::to_string(count);
  for (auto at = std::ssize(digits) - 3; at > (count < 0 ? 1 : 0); at -= 3) {
    digits.insert(at, 1, ',');
  }
  return digits;
}

std::string count_of(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

std::string format_shape(std::span<const int64_t> shape) {
  std::string out = "[";
  for (const int64_t size : shape) {
    if (out.size() > 1) out += ", ";
    out += std::to_string(size);
  }
  return out + "]";
}

std::string format_box(std::span<const int64_t> offsets, std::span<const int64_t> sizes) {
  std::vector<std::string> ranges;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    int64_t end = 0;
    const bool overflows = __builtin_add_overflow(offsets[dim], sizes[dim], &end);
    ranges.push_back(overflows ? fmt::format("{}:+{}", offsets[dim], sizes[dim])
                               : fmt::format("{}:{}", offsets[dim], end));
  }
  return "[" + join(ranges, ", ") + "]";
}

std::string format_runs(std::span<const int64_t> numbers) {
  std::vector<std::string> runs;
  for (size_t first = 0; first < numbers.size();) {
    size_t last = first;
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(numbers[first])
                                 : fmt::format("{}..{}", numbers[first], numbers[last]));
    first = last + 1;
  }
  return join(runs, ",");
}

std::string to_string(const Finding& finding) {
  std::string subject;
  if (finding.key) subject = finding.key->empty() ? " ''" : " " + printable(*finding.key);
  if (finding.file) {
    subject += fmt::format(" {}{}", finding.key ? "in " : "", printable(*finding.file));
  }
  return fmt::format("{}[{}]{}: {}", to_string(finding.severity), finding.code, subject,
                     finding.message);
}

std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

std::optional<int64_t> parse_size(std::string_view text) {
  double amount = 0;
  const auto [end, error] =
      std::from_chars(text.begin(), text.end(), amount, std::chars_format::fixed);
  if (error != std::errc()) return std::nullopt;
  std::string unit = lower_case({end, text.end()});
  std::erase(unit, ' ');
  if (!unit.empty() && unit != "b") {
    const size_t power = std::string_view("kmgtp").find(unit[0]);
    const std::string suffix = unit.substr(1);
    if (power == std::string_view::npos || (!suffix.empty() && suffix != "ib" && suffix != "b")) {
      return std::nullopt;
    }
    amount *= std::pow(suffix == "b" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
  }
  constexpr double kTooManyBytes = 0x1p62;
  if (std::isnan(amount) || amount < 0 || amount >= kTooManyBytes) return std::nullopt;
  return std::llround(amount);
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

}  // namespace shardkit
