#include "lib/text/keys.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "lib/text/format.hpp"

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

/// A key cut into text, number, text, ..., text. A folded number holds its set in braces.
struct KeyParts {
  std::vector<std::string> parts;
  std::vector<size_t> members;
};

constexpr size_t kMostFoldedNumbers = 8;
constexpr size_t kMostFoldedDigits = 9;

std::vector<std::string> split_at_numbers(std::string_view key) {
  std::vector<std::string> parts(1);
  while (!key.empty()) {
    const char before = parts.back().empty() ? '.' : parts.back().back();
    const std::string_view digits = take_digits(key);
    // A number with leading zeros is not folded, since the pattern could not show them.
    const bool is_plain_number = !digits.empty() && digits.size() <= kMostFoldedDigits &&
                                 (digits == "0" || digits[0] != '0');
    // The digit of "w1" or "fc2" is part of a name, but that of "rank3" is a position in a series.
    const bool is_position =
        is_plain_number &&
        (std::isalpha(static_cast<unsigned char>(before)) == 0 || parts.back().ends_with("rank"));
    if (is_position && parts.size() < 2 * kMostFoldedNumbers) {
      parts.emplace_back(digits);
      parts.emplace_back();
    } else if (!digits.empty()) {
      parts.back() += digits;
    } else {
      parts.back() += key[0];
      key.remove_prefix(1);
    }
  }
  return parts;
}

/// Joins the rows that differ only in the number at `position`.
std::vector<KeyParts> fold_position(std::vector<KeyParts> rows, size_t position,
                                    std::span<const LabelledKey> keys) {
  std::vector<KeyParts> folded;
  std::map<std::vector<std::string>, std::vector<const KeyParts*>> families;
  for (KeyParts& row : rows) {
    if (position >= row.parts.size()) {
      folded.push_back(std::move(row));
      continue;
    }
    // Rows fold together if their labels and all their other parts agree. Putting the label in
    // place of the number makes one key of both.
    std::vector<std::string> family = row.parts;
    family[position] = keys[row.members[0]].label;
    families[std::move(family)].push_back(&row);
  }
  for (const auto& [family, rows_alike] : families) {
    KeyParts joined{.parts = rows_alike[0]->parts};
    std::vector<int64_t> numbers;
    for (const KeyParts* row : rows_alike) {
      numbers.push_back(std::stoll(row->parts[position]));
      joined.members.insert(joined.members.end(), row->members.begin(), row->members.end());
    }
    std::sort(numbers.begin(), numbers.end());
    numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
    if (numbers.size() > 1) joined.parts[position] = fmt::format("{{{}}}", format_runs(numbers));
    folded.push_back(std::move(joined));
  }
  return folded;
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

std::vector<FoldedKeys> fold_keys(std::span<const LabelledKey> keys) {
  std::vector<KeyParts> rows;
  size_t most_parts = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    rows.push_back({.parts = split_at_numbers(keys[i].key), .members = {i}});
    most_parts = std::max(most_parts, rows.back().parts.size());
  }
  // The numbers are the parts at odd positions. They are folded from the last to the first.
  for (auto position = static_cast<int64_t>(most_parts) - 2; position > 0; position -= 2) {
    rows = fold_position(std::move(rows), position, keys);
  }
  const auto by_key = [&](size_t a, size_t b) { return natural_less(keys[a].key, keys[b].key); };
  std::vector<FoldedKeys> folded;
  for (KeyParts& row : rows) {
    std::stable_sort(row.members.begin(), row.members.end(), by_key);
    const std::string pattern = printable(join(row.parts, ""));
    folded.push_back({pattern.empty() ? "''" : pattern, std::move(row.members)});
  }
  std::stable_sort(folded.begin(), folded.end(), [&](const FoldedKeys& a, const FoldedKeys& b) {
    return by_key(a.members[0], b.members[0]);
  });
  return folded;
}

std::string summarize_keys(std::span<const std::string> keys, size_t most_patterns) {
  constexpr size_t kMostPatternBytes = 160;
  std::vector<LabelledKey> labelled;
  for (const std::string& key : keys) labelled.push_back({.key = key});
  std::vector<std::string> shown;
  int64_t left = std::ssize(keys);
  for (const FoldedKeys& row : fold_keys(labelled)) {
    if (shown.size() == most_patterns) break;
    shown.push_back(shorten(row.pattern, kMostPatternBytes));
    left -= std::ssize(row.members);
  }
  return join(shown, ", ") + (left > 0 ? fmt::format(" and {} more", format_count(left)) : "");
}

}  // namespace shardkit
