#include "formats/models/scanner.hpp"

#include <algorithm>

#include "lib/base/errors.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

bool is_in_word(char letter) {
  return is_digit(letter) || letter == '_' || letter == '.' || (letter >= 'a' && letter <= 'z') ||
         (letter >= 'A' && letter <= 'Z');
}

}  // namespace

void Scanner::skip_blanks() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n"), rest_.size()));
}

void Scanner::throw_expected(std::string_view wanted) const {
  constexpr size_t kLongestShown = 20;
  if (rest_.empty()) throw_damage("{} is missing at the end", wanted);
  throw_damage("{} is expected at {}", wanted, quote(shorten(rest_, kLongestShown)));
}

bool Scanner::take(std::string_view token) {
  skip_blanks();
  if (!rest_.starts_with(token)) return false;
  const bool goes_on = rest_.size() > token.size() && is_in_word(rest_[token.size()]);
  if (is_in_word(token.back()) && goes_on) return false;
  rest_.remove_prefix(token.size());
  return true;
}

void Scanner::require(std::string_view token) {
  if (!take(token)) throw_expected(quote(token));
}

void Scanner::require_end() {
  skip_blanks();
  if (!rest_.empty()) throw_expected("the end");
}

std::string Scanner::word(std::string_view wanted) {
  skip_blanks();
  std::string found(rest_.begin(), std::ranges::find_if_not(rest_, is_in_word));
  if (found.empty()) throw_expected(wanted);
  rest_.remove_prefix(found.size());
  return found;
}

std::string Scanner::up_to(char end) {
  const size_t length = rest_.find(end);
  if (length == std::string_view::npos) throw_damage("{} is missing", quote({&end, 1}));
  std::string found(rest_.substr(0, length));
  rest_.remove_prefix(length + 1);
  return found;
}

}  // namespace shardkit::models
