#include "lib/base/name.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

bool is_capital(char letter) { return letter >= 'A' && letter <= 'Z'; }

bool is_same_letter(char a, char b) {
  const auto small = [](char letter) { return is_capital(letter) ? letter - 'A' + 'a' : letter; };
  return small(a) == small(b);
}

bool splits_word(std::string_view text, size_t at) {
  if (at == 0 || at >= text.size() || !is_letter(text[at - 1]) || !is_letter(text[at])) {
    return false;
  }
  return is_capital(text[at - 1]) || !is_capital(text[at]);
}

bool has_words_at(std::string_view text, size_t at, std::string_view words) {
  return std::ranges::equal(text.substr(at, words.size()), words, is_same_letter) &&
         !splits_word(text, at) && !splits_word(text, at + words.size());
}

bool ends_with_words(std::string_view text, std::string_view words) {
  return text.size() >= words.size() && has_words_at(text, text.size() - words.size(), words);
}

size_t find_word(std::string_view text, std::string_view word) {
  for (size_t at = 0; at + word.size() <= text.size(); ++at) {
    if (has_words_at(text, at, word)) return at;
  }
  return std::string_view::npos;
}

bool is_width_of_dtype(std::string_view before, std::string_view digits) {
  constexpr std::array<std::string_view, 5> kKinds = {"fp", "bf", "int", "float", "bfloat"};
  constexpr std::array<std::string_view, 5> kWidths = {"4", "8", "16", "32", "64"};
  return std::ranges::count(kWidths, digits) > 0 &&
         std::ranges::any_of(kKinds, [&](auto kind) { return ends_with_words(before, kind); });
}

bool matches_from(std::string_view text, size_t at, std::string_view pattern) {
  for (; !pattern.empty() && pattern[0] != '*'; pattern.remove_prefix(1)) {
    if (at == text.size() || !is_same_letter(text[at], pattern[0])) return false;
    ++at;
  }
  if (pattern.empty()) return at == text.size();
  if (splits_word(text, at)) return false;
  for (size_t end = at; end <= text.size(); ++end) {
    if (!splits_word(text, end) && matches_from(text, end, pattern.substr(1))) return true;
  }
  return false;
}

}  // namespace

Name::Name(std::string_view text) : text_(text) {
  for (size_t at = 0; at < text.size();) {
    size_t end = at;
    while (end < text.size() && is_digit(text[end])) ++end;
    const std::string_view digits = text.substr(at, end - at);
    if (digits.empty()) {
      series_ += text[at];
    } else if (is_width_of_dtype(text.substr(0, at), digits)) {
      series_ += digits;
    } else {
      series_ += '#';
      numbers_.push_back(
          {parse_integer(digits).value_or(std::numeric_limits<int64_t>::max()), at, end});
    }
    at = std::max(end, at + 1);
  }
}

std::vector<int64_t> Name::values() const {
  std::vector<int64_t> values;
  for (const Number& number : numbers_) values.push_back(number.value);
  return values;
}

std::string Name::shown_series() const {
  std::string shown = series_;
  std::ranges::replace(shown, '#', '*');
  return shown;
}

std::string Name::unnumbered() const {
  std::string rest;
  for (const char letter : series_) {
    if (letter != '#') {
      rest += letter;
    } else if (rest.ends_with('_') || rest.ends_with('-')) {
      rest.pop_back();
    }
  }
  return rest;
}

bool Name::matches(std::string_view pattern) const { return matches_from(series_, 0, pattern); }

bool Name::has_word(std::string_view word) const {
  return find_word(series_, word) != std::string_view::npos;
}

bool Name::precedes(std::string_view words, const Number& number) const {
  std::string_view before = std::string_view(text_).substr(0, number.begin);
  if (!before.empty() && !is_letter(before.back())) before.remove_suffix(1);
  return ends_with_words(before, words);
}

std::string Name::series_without(std::string_view word) const {
  const size_t at = find_word(series_, word);
  if (at == std::string_view::npos) return series_;
  const auto is_sign = [&](size_t place) {
    return place < series_.size() && !is_letter(series_[place]) && series_[place] != '#';
  };
  if (at > 0 && is_sign(at - 1)) return std::string(series_).erase(at - 1, word.size() + 1);
  return std::string(series_).erase(at, word.size() + (is_sign(at + word.size()) ? 1 : 0));
}

}  // namespace shardkit
