#include <algorithm>
#include <compare>
#include <map>
#include <numeric>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

constexpr size_t kMostFoldedNumbers = 8;
constexpr size_t kMostFoldedDigits = 9;

/// Cuts a key into texts and the numbers between them. The texts are views of the key.
void split_at_numbers(std::string_view key, std::vector<std::string_view>& texts,
                      std::vector<int64_t>& numbers) {
  size_t text_begin = 0;
  for (size_t begin = 0, end = 0; begin < key.size(); begin = std::max(end, begin + 1)) {
    while (begin < key.size() && !is_digit(key[begin])) ++begin;
    end = begin;
    while (end < key.size() && is_digit(key[end])) ++end;
    const std::string_view digits = key.substr(begin, end - begin);
    // A number with leading zeros is not folded, since the pattern could not show them.
    if (digits.empty() || digits.size() > kMostFoldedDigits ||
        (digits.size() > 1 && digits[0] == '0')) {
      continue;
    }
    // The digit of "w1" or "fc2" is part of a name, but that of "rank3" is a position in a series.
    const std::string_view before = key.substr(text_begin, begin - text_begin);
    const bool is_position =
        before.empty() || !is_letter(before.back()) || before.ends_with("rank");
    if (!is_position || texts.size() == kMostFoldedNumbers) continue;
    texts.push_back(before);
    numbers.push_back(parse_integer(digits).value_or(0));
    text_begin = end;
  }
  texts.push_back(key.substr(text_begin));
}

/// Keys with one label that differ only in their numbers.
class KeySeries {
 public:
  explicit KeySeries(size_t width) : width_(width) {}

  void add(size_t position, std::span<const int64_t> numbers) {
    positions_.push_back(position);
    cells_.insert(cells_.end(), numbers.begin(), numbers.end());
  }

  /// `texts` stand around the numbers.
  void fold(std::span<const std::string_view> texts, std::vector<FoldedKeys>& folded) {
    // The order of the numbers is the natural order of the keys.
    std::vector<size_t> rows(positions_.size());
    std::iota(rows.begin(), rows.end(), 0);
    sort_rows(rows, /*skipped=*/width_);
    const std::vector<size_t> natural_order = rows;
    joined_to_.resize(rows.size());
    std::iota(joined_to_.begin(), joined_to_.end(), 0);
    for (size_t column = width_; column-- > 0;) rows = fold_column(std::move(rows), column);

    std::map<size_t, FoldedKeys> by_row;
    for (const size_t row : rows) by_row[row].pattern = pattern_of(row, texts);
    for (const size_t key : natural_order) {
      size_t row = key;
      while (joined_to_[row] != row) row = joined_to_[row];
      by_row[row].members.push_back(positions_[key]);
    }
    for (auto& [row, keys] : by_row) folded.push_back(std::move(keys));
  }

 private:
  int64_t& cell(size_t row, size_t column) { return cells_[row * width_ + column]; }

  /// Compares two rows by all columns but `skipped`, which may be past the last.
  std::strong_ordering compare(size_t a, size_t b, size_t skipped) {
    for (size_t column = 0; column < width_; ++column) {
      if (column != skipped && cell(a, column) != cell(b, column)) {
        return cell(a, column) <=> cell(b, column);
      }
    }
    return std::strong_ordering::equal;
  }

  void sort_rows(std::vector<size_t>& rows, size_t skipped) {
    const auto is_less = [&](size_t a, size_t b) { return std::is_lt(compare(a, b, skipped)); };
    if (!std::ranges::is_sorted(rows, is_less)) std::ranges::stable_sort(rows, is_less);
  }

  /// Joins the rows that differ only in this column, and returns those that are left.
  std::vector<size_t> fold_column(std::vector<size_t> rows, size_t column) {
    sort_rows(rows, column);
    std::vector<size_t> left;
    for (size_t first = 0, end = 0; first < rows.size(); first = end) {
      std::vector<int64_t> numbers;
      for (; end < rows.size() && std::is_eq(compare(rows[first], rows[end], column)); ++end) {
        numbers.push_back(cell(rows[end], column));
        joined_to_[rows[end]] = rows[first];
      }
      std::ranges::sort(numbers);
      numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
      if (numbers.size() > 1) cell(rows[first], column) = cell_for_set(format_runs(numbers));
      left.push_back(rows[first]);
    }
    return left;
  }

  int64_t cell_for_set(const std::string& runs) {
    const auto [known, is_new] = cells_of_sets_.try_emplace(runs, -1 - std::ssize(sets_));
    if (is_new) sets_.push_back("{" + runs + "}");
    return known->second;
  }

  std::string pattern_of(size_t row, std::span<const std::string_view> texts) {
    std::string pattern(texts[0]);
    for (size_t column = 0; column < width_; ++column) {
      const int64_t value = cell(row, column);
      pattern.append(value < 0 ? sets_[-1 - value] : std::to_string(value))
          .append(texts[column + 1]);
    }
    return pattern.empty() ? "''" : printable(pattern);
  }

  size_t width_;
  std::vector<size_t> positions_;  ///< For each row, the position of its key in the input.
  /// The numbers, row by row. Once rows have been joined, a negative one stands for one of `sets_`.
  std::vector<int64_t> cells_;
  std::vector<size_t> joined_to_;
  std::vector<std::string> sets_;
  std::map<std::string, int64_t> cells_of_sets_;
};

}  // namespace

std::vector<FoldedKeys> fold_keys(std::span<const LabelledKey> keys) {
  // The series, keyed by their texts and then their label.
  std::map<std::vector<std::string_view>, KeySeries> all_series;
  std::vector<std::string_view> texts;
  std::vector<int64_t> numbers;
  // Neighbouring keys are mostly of one series, so the series seldom needs looking up.
  auto latest = all_series.end();
  for (size_t i = 0; i < keys.size(); ++i) {
    texts.clear();
    numbers.clear();
    split_at_numbers(keys[i].key, texts, numbers);
    texts.emplace_back(keys[i].label);
    if (latest == all_series.end() || latest->first != texts) {
      latest = all_series.try_emplace(texts, numbers.size()).first;
    }
    latest->second.add(i, numbers);
  }
  std::vector<FoldedKeys> folded;
  for (auto& [around, series] : all_series) series.fold(around, folded);
  std::ranges::sort(folded, [&](const FoldedKeys& a, const FoldedKeys& b) {
    const std::string& left = keys[a.members[0]].key;
    const std::string& right = keys[b.members[0]].key;
    return left == right ? a.members[0] < b.members[0] : natural_less(left, right);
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
