#include "lib/base/json_cursor.hpp"

#include <algorithm>
#include <charconv>

#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/position_index.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// Whether `text` is printable and has no escapes. The loop has no early exit, so that the compiler
/// can test many letters at once.
bool is_plain_ascii(std::string_view text) {
  std::uint8_t has_other = 0;
  for (const char letter : text) {
    has_other |= static_cast<std::uint8_t>(letter < ' ' || letter > '~' || letter == '\\');
  }
  return has_other == 0;
}

}  // namespace

JsonCursor::JsonCursor(std::string_view text) : text_(text) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) at_ = kByteOrderMark.size();
}

/// Lets parse_json() throw if it can, since its message says best where the fault lies.
void JsonCursor::throw_syntax_fault() const {
  static_cast<void>(parse_json(text_));
  throw_damage("not valid JSON, at byte {}", at_);
}

/// As in the library, a zero byte ends a comment of one line, and breaks the other kind.
size_t JsonCursor::last_of_comment() const {
  using namespace std::string_view_literals;
  const std::string_view rest = text_.substr(at_);
  if (rest.starts_with("//")) {
    return at_ + std::min(rest.find_first_of("\r\n\0"sv), rest.size() - 1);
  }
  const size_t end = rest.find("*/", 2);
  const bool is_whole = end != rest.npos && rest.substr(0, end).find('\0') == rest.npos;
  if (!rest.starts_with("/*") || !is_whole) throw_syntax_fault();
  return at_ + end + 1;
}

char JsonCursor::peek() {
  for (; at_ < text_.size(); ++at_) {
    const char letter = text_[at_];
    if (letter == ' ' || letter == '\n' || letter == '\r' || letter == '\t') continue;
    if (letter != '/') return letter;
    at_ = last_of_comment();
  }
  return 0;
}

bool JsonCursor::skip(char wanted) {
  if (peek() != wanted) return false;
  ++at_;
  return true;
}

void JsonCursor::skip_string() {
  for (++at_; at_ < text_.size() && text_[at_] != '"'; ++at_) {
    if (text_[at_] == '\\') ++at_;
  }
  if (at_ >= text_.size()) throw_syntax_fault();
  ++at_;
}

Json JsonCursor::take_value() {
  const bool is_string = peek() == '"';
  const size_t begin = at_;
  for (int64_t depth = 0; !is_string || at_ == begin;) {
    const char letter = peek();
    const bool closes = letter == '}' || letter == ']';
    if (letter == 0 || (depth == 0 && (closes || letter == ','))) break;
    if (letter == '"') {
      skip_string();
      continue;
    }
    depth += int{letter == '{' || letter == '['} - int{closes};
    ++at_;
  }
  // The space keeps parse_json() from accepting a byte-order mark at the start of the value.
  const std::string value = " " + std::string(text_.substr(begin, at_ - begin));
  try {
    return parse_json(value);
  } catch (const Fault&) {
    throw_syntax_fault();
  }
}

std::string_view JsonCursor::take_string(std::string_view what) {
  if (peek() == '"') {
    const std::string_view rest = text_.substr(at_ + 1);
    const size_t length = rest.find('"');
    if (length != rest.npos && is_plain_ascii(rest.substr(0, length))) {
      at_ += length + 2;
      return rest.substr(0, length);
    }
  }
  return unescaped_.emplace_back(json_string(take_value(), what));
}

bool JsonCursor::take_plain_counts(Shape& counts) {
  if (!skip('[')) return false;
  while (is_digit(peek()) && counts.size() < limits::kDims) {
    const char* const first = &text_[at_];
    const auto [end, error] =
        std::from_chars(first, text_.data() + text_.size(), counts.emplace_back());
    if (error != std::errc() || (*first == '0' && end > first + 1)) return false;
    at_ += end - first;
    if (!skip(',')) return skip(']');
  }
  return counts.empty() && skip(']');
}

Shape JsonCursor::take_counts(std::string_view what) {
  const size_t begin = at_;
  Shape counts;
  counts.reserve(2);
  if (take_plain_counts(counts)) return counts;
  at_ = begin;
  return json_counts(take_value(), what);
}

void JsonCursor::require_distinct_names(size_t first) const {
  const std::span<const std::string_view> names = std::span(names_).subspan(first);
  PositionIndex seen(names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    const auto is_same = [&](size_t other) { return names[other] == names[i]; };
    if (seen.find_or_add(hash_text(names[i]), i, is_same) != i) {
      throw_damage("{} is given twice", quote(names[i]));
    }
  }
}

void JsonCursor::for_each_member(std::string_view what,
                                 const std::function<void(std::string_view)>& visit) {
  if (!skip('{')) {
    static_cast<void>(json_object(take_value(), what));
    throw_syntax_fault();
  }
  if (skip('}')) return;
  const size_t first = names_.size();
  do {
    if (peek() != '"') throw_syntax_fault();
    const std::string_view name = names_.emplace_back(take_string("a name"));
    if (!skip(':')) throw_syntax_fault();
    visit(name);
  } while (skip(','));
  if (!skip('}')) throw_syntax_fault();
  require_distinct_names(first);
  names_.resize(first);
}

void JsonCursor::require_end() {
  if (peek() != 0) throw_syntax_fault();
}

}  // namespace shardkit
