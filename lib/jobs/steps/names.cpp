#include "lib/jobs/steps/names.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"

namespace shardkit {
namespace {

/// The letters that `text` ends in, in lower case.
std::string last_word(std::string_view text) {
  size_t begin = text.size();
  while (begin > 0 && is_letter(text[begin - 1])) --begin;
  return lower_case(text.substr(begin));
}

bool is_dtype(const std::string& word, std::string_view digits) {
  constexpr std::array<std::string_view, 5> kKinds = {"fp", "bf", "int", "float", "bfloat"};
  constexpr std::array<std::string_view, 5> kWidths = {"4", "8", "16", "32", "64"};
  return std::ranges::count(kKinds, word) > 0 && std::ranges::count(kWidths, digits) > 0;
}

struct SplitName {
  std::string family;
  std::vector<int64_t> numbers;
};

SplitName split_off_numbers(std::string_view name) {
  SplitName parts;
  for (size_t at = 0; at < name.size();) {
    size_t end = at;
    while (end < name.size() && is_digit(name[end])) ++end;
    const std::string_view digits = name.substr(at, end - at);
    if (digits.empty()) {
      parts.family += name[at];
    } else if (is_dtype(last_word(name.substr(0, at)), digits)) {
      parts.family += digits;
    } else {
      parts.family += '#';
      parts.numbers.push_back(parse_integer(digits).value_or(std::numeric_limits<int64_t>::max()));
    }
    at = std::max(end, at + 1);
  }
  return parts;
}

}  // namespace

std::string family_of(std::string_view name) { return split_off_numbers(name).family; }

std::string shown_family_of(std::string_view name) {
  std::string family = family_of(name);
  std::ranges::replace(family, '#', '*');
  return family;
}

std::string group_of(std::string_view name) {
  std::string group;
  for (const char letter : family_of(name)) {
    if (letter != '#') {
      group += letter;
    } else if (group.ends_with('_') || group.ends_with('-')) {
      group.pop_back();
    }
  }
  return group;
}

std::vector<int64_t> numbers_in(std::string_view name) { return split_off_numbers(name).numbers; }

bool is_named_as(std::span<const std::string_view> globs, const std::string& path) {
  const std::string family = family_of(name_of(path));
  return std::ranges::any_of(
      globs, [&](std::string_view glob) { return glob_matches(std::string(glob), family); });
}

bool counts_steps(const std::string& name) {
  if (std::ranges::none_of(name, is_letter)) return true;
  std::vector<std::string> before_numbers = split(family_of(name), '#');
  before_numbers.pop_back();
  return std::ranges::any_of(before_numbers, [](std::string text) {
    if (!text.empty() && !is_letter(text.back())) text.pop_back();
    return std::ranges::count(registry().conventions.step_words, last_word(text)) > 0;
  });
}

bool has_word(const std::string& name, std::span<const std::string_view> words) {
  std::string spaced = lower_case(name);
  std::ranges::replace_if(
      spaced, [](char letter) { return !is_letter(letter); }, ' ');
  return std::ranges::any_of(split(spaced, ' '), [&](const std::string& word) {
    return std::ranges::count(words, word) > 0;
  });
}

const PiecePattern* piece_pattern_of(const std::string& name) {
  for (const PiecePattern& pattern : registry().conventions.pieces) {
    if (is_named_as({&pattern.glob, 1}, name)) return &pattern;
  }
  return nullptr;
}

bool names_training_state(const std::string& path) {
  return std::ranges::any_of(split(path, '/'), [](const std::string& name) {
    return is_named_as(registry().conventions.training_state, name);
  });
}

std::string summarize_names(std::span<const std::string> names) {
  constexpr size_t kMostPatterns = 24;
  return summarize_keys(names, kMostPatterns);
}

bool is_hidden(const std::string& path) {
  return path.starts_with('.') || path.find("/.") != std::string::npos;
}

}  // namespace shardkit
