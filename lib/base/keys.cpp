#include "lib/base/keys.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <numeric>

#include "lib/base/text.hpp"

namespace shardkit {
namespace {

std::string_view take_digits(std::string_view& text) {
  size_t length = 0;
  while (length < text.size() && is_digit(text[length])) ++length;
  const std::string_view digits = text.substr(0, length);
  text.remove_prefix(length);
  return digits;
}

std::string_view without_leading_zeros(std::string_view digits) {
  return digits.substr(std::min(digits.find_first_not_of('0'), digits.size()));
}

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0];
    ++row[0];
    for (size_t i = 0; i < to.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i] ? 0 : 1);
      diagonal = row[i + 1];
      row[i + 1] = std::min({replaced, row[i] + 1, row[i + 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

bool natural_less(std::string_view left, std::string_view right) {
  std::string_view a = left;
  std::string_view b = right;
  while (!a.empty() && !b.empty()) {
    if (is_digit(a[0]) && is_digit(b[0])) {
      const std::string_view x = without_leading_zeros(take_digits(a));
      const std::string_view y = without_leading_zeros(take_digits(b));
      if (x != y) return x.size() != y.size() ? x.size() < y.size() : x < y;
    } else if (a[0] != b[0]) {
      return a < b;
    } else {
      a.remove_prefix(1);
      b.remove_prefix(1);
    }
  }
  if (a.size() != b.size()) return a.empty();
  // The keys differ at most in leading zeros.
  return left < right;
}

bool glob_matches(const std::string& glob, const std::string& key) {
  return glob == key || fnmatch(glob.c_str(), key.c_str(), 0) == 0;
}

std::vector<int64_t> match_numbers(std::string_view pattern, std::string_view name) {
  std::vector<int64_t> numbers;
  for (const char wanted : pattern) {
    if (wanted == '#') {
      const std::optional<int64_t> number = parse_integer(take_digits(name));
      if (!number) return {};
      numbers.push_back(*number);
    } else if (name.starts_with(wanted)) {
      name.remove_prefix(1);
    } else {
      return {};
    }
  }
  return name.empty() ? numbers : std::vector<int64_t>();
}

std::string did_you_mean(std::string_view typed, std::span<const std::string_view> candidates) {
  constexpr size_t kMostSuggestions = 3;
  constexpr size_t kComparedBytes = 200;
  const std::string wanted = lower_case(typed.substr(0, kComparedBytes));
  std::vector<std::pair<size_t, std::string_view>> near;
  for (const std::string_view candidate : candidates) {
    const std::string spelled = lower_case(candidate.substr(0, kComparedBytes));
    // Users often leave out a prefix, so a candidate that contains what was typed counts as being
    // one typo away.
    const bool contains = wanted.size() > 2 && spelled.find(wanted) != std::string::npos;
    const size_t distance = contains ? 1 : edit_distance(wanted, spelled);
    if (distance <= std::max<size_t>(2, wanted.size() / 4)) near.emplace_back(distance, candidate);
  }
  std::sort(near.begin(), near.end());
  std::vector<std::string> best;
  for (const auto& [distance, candidate] : near) {
    if (distance == near[0].first && best.size() < kMostSuggestions) {
      best.push_back(quote(candidate));
    }
  }
  return best.empty() ? "" : fmt::format("; did you mean {}?", join(best, " or "));
}

std::string subtree_hint(const std::string& glob, const std::string& key) {
  const std::string beneath = glob + (glob.ends_with('.') ? "*" : ".*");
  return glob_matches(beneath, key) ? "; the keys beneath it are " + quote(beneath) : "";
}

}  // namespace shardkit
