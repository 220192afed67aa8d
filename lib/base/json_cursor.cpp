#include "lib/base/json_cursor.hpp"

#include <algorithm>
#include <bit>
#include <charconv>

#include "lib/base/bytes.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// The position of the first quotation mark, backslash or byte that is not printable ASCII, or else
/// the length. Most strings are short, so it tests a word at a time and makes no call.
size_t find_special(std::string_view text) {
  constexpr std::uint64_t kOnes = ~std::uint64_t{0} / 0xff;
  size_t at = 0;
  for (; at + sizeof kOnes <= text.size(); at += sizeof kOnes) {
    const auto word = load<std::uint64_t>(&text[at]);
    // A plain byte leaves its top bit clear in each of these terms, and carries into no other byte.
    const std::uint64_t marks =
        (((word ^ (kOnes * '"')) - kOnes) | ((word ^ (kOnes * '\\')) - kOnes) |
         (word - kOnes * ' ') | (word + kOnes) | word) &
        (kOnes * 0x80);
    if (marks != 0) return at + std::countr_zero(marks) / 8;
  }
  const auto is_plain = [](char letter) {
    return letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
  };
  return std::find_if_not(text.begin() + at, text.end(), is_plain) - text.begin();
}

}  // namespace

void JsonCursor::throw_syntax_fault() const {
  if (at_ >= text_.size()) throw_damage("not valid JSON: it ends too soon");
  throw_damage("not valid JSON: it has {} at byte {}", quote(shorten(text_.substr(at_), 24)), at_);
}

char JsonCursor::peek() {
  for (; at_ < text_.size(); ++at_) {
    const char letter = text_[at_];
    if (letter != ' ' && letter != '\n' && letter != '\r' && letter != '\t') return letter;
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

int64_t JsonCursor::skip_value() {
  const bool is_string = peek() == '"';
  const size_t begin = at_;
  int64_t deepest = 0;
  for (int64_t depth = 0; !is_string || at_ == begin;) {
    const char letter = peek();
    const bool closes = letter == '}' || letter == ']';
    if (letter == 0 || (depth == 0 && (closes || letter == ','))) break;
    if (letter == '"') {
      skip_string();
      continue;
    }
    depth += int{letter == '{' || letter == '['} - int{closes};
    deepest = std::max(deepest, depth);
    ++at_;
  }
  // The space keeps the parser from accepting a byte-order mark at the start of the value.
  const std::string value = " " + std::string(text_.substr(begin, at_ - begin));
  // The parser would take a zero byte for the end of the text.
  const bool is_json = dialect_ == JsonDialect::python
                           ? !find_json_fault(value)
                           : value.find('\0') == std::string::npos && Json::accept(value);
  if (!is_json) {
    at_ = begin;
    throw_syntax_fault();
  }
  return deepest;
}

Json JsonCursor::take_value() {
  const size_t begin = at_;
  skip_value();
  return parse_json(text_.substr(begin, at_ - begin));
}

std::string_view JsonCursor::take_string(std::string_view what) {
  if (peek() == '"') {
    const std::string_view rest = text_.substr(at_ + 1);
    const size_t length = find_special(rest);
    if (length < rest.size() && rest[length] == '"') {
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

void JsonCursor::for_each_member(std::string_view what,
                                 const std::function<void(std::string_view)>& visit) {
  if (!skip('{')) {
    static_cast<void>(json_object(take_value(), what));
    throw_syntax_fault();
  }
  if (skip('}')) return;
  do {
    if (peek() != '"') throw_syntax_fault();
    const std::string_view name = take_string("a name");
    if (!skip(':')) throw_syntax_fault();
    visit(name);
  } while (skip(','));
  if (!skip('}')) throw_syntax_fault();
}

void JsonCursor::require_end() {
  peek();
  if (at_ < text_.size()) throw_syntax_fault();
}

}  // namespace shardkit
