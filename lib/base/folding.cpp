#include <algorithm>
#include <charconv>
#include <compare>
#include <map>
#include <numeric>
#include <unordered_map>

#include "lib/base/bytes.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

constexpr size_t kMostFoldedNumbers = 8;
constexpr size_t kMostFoldedDigits = 9;  ///< So that a number fits 32 bits.

/// A number with leading zeros is not folded, since the pattern could not show them.
bool is_foldable(std::string_view digits) {
  return !digits.empty() && digits.size() <= kMostFoldedDigits &&
         (digits.size() == 1 || digits[0] != '0');
}

/// Cuts a key into texts and the numbers between them. The texts are views of the key.
void split_at_numbers(std::string_view key, std::vector<std::string_view>& texts,
                      std::vector<int32_t>& numbers) {
  size_t text_begin = 0;
  for (size_t begin = 0, end = 0; begin < key.size(); begin = std::max(end, begin + 1)) {
    while (begin < key.size() && !is_digit(key[begin])) ++begin;
    end = begin;
    while (end < key.size() && is_digit(key[end])) ++end;
    const std::string_view digits = key.substr(begin, end - begin);
    if (!is_foldable(digits)) continue;
    // The digit of "w1" or "fc2" is part of a name, but that of "rank3" is a position in a series.
    const std::string_view before = key.substr(text_begin, begin - text_begin);
    const bool is_position =
        before.empty() || !is_letter(before.back()) || before.ends_with("rank");
    if (!is_position || texts.size() == kMostFoldedNumbers) continue;
    texts.push_back(before);
    std::from_chars(digits.data(), digits.data() + digits.size(), numbers.emplace_back());
    text_begin = end;
  }
  texts.push_back(key.substr(text_begin));
}

/// Takes the key's numbers if split_at_numbers() would give just these texts, which it has given
/// for another key. That is far quicker than splitting.
bool has_texts(std::string_view key, std::span<const std::string_view> texts,
               std::vector<int32_t>& numbers) {
  for (const std::string_view text : texts.first(texts.size() - 1)) {
    if (!key.starts_with(text)) return false;
    key.remove_prefix(text.size());
    const size_t count = std::ranges::find_if_not(key, is_digit) - key.begin();
    if (!is_foldable(key.substr(0, count))) return false;
    std::from_chars(key.data(), key.data() + count, numbers.emplace_back());
    key.remove_prefix(count);
  }
  return key == texts.back();
}

}  // namespace

struct FoldedRow {
  FoldedKeys keys;
  std::string first_key;
};

/// Keys with one label that differ only in their numbers.
class KeySeries {
 public:
  explicit KeySeries(size_t width) : width_(width) {}

  void add(uint32_t position, std::span<const int32_t> numbers) {
    positions_.push_back(position);
    cells_.insert(cells_.end(), numbers.begin(), numbers.end());
  }

  /// `texts` stand around the numbers.
  void fold(std::span<const std::string_view> texts, bool lists_all,
            std::vector<FoldedRow>& folded) {
    // The order of the numbers is the natural order of the keys.
    std::vector<uint32_t> rows(positions_.size());
    std::iota(rows.begin(), rows.end(), 0);
    sort_rows(rows, /*skipped=*/width_);
    const std::vector<uint32_t> natural_order = lists_all ? rows : std::vector<uint32_t>();
    joined_to_.resize(rows.size());
    std::iota(joined_to_.begin(), joined_to_.end(), 0);
    for (size_t column = width_; column-- > 0;) rows = fold_column(std::move(rows), column);

    std::map<size_t, FoldedRow> by_row;
    for (const size_t row : rows) {
      const std::string pattern = spell(texts, row, /*only_first=*/false);
      by_row[row] = {{.pattern = pattern.empty() ? "''" : printable(pattern)},
                     spell(texts, row, /*only_first=*/true)};
      // Rows are always joined to the first of them.
      if (!lists_all) by_row[row].keys.members = {positions_[row]};
    }
    for (const size_t key : natural_order) {
      size_t row = key;
      while (joined_to_[row] != row) row = joined_to_[row];
      by_row[row].keys.members.push_back(positions_[key]);
    }
    for (auto& [row, keys] : by_row) folded.push_back(std::move(keys));
  }

 private:
  struct NumberSet {
    std::string text;
    int64_t least = 0;
  };

  int32_t& cell(size_t row, size_t column) { return cells_[row * width_ + column]; }

  /// Compares two rows by all columns but `skipped`, which may be past the last.
  std::strong_ordering compare(size_t a, size_t b, size_t skipped) {
    for (size_t column = 0; column < width_; ++column) {
      if (column != skipped && cell(a, column) != cell(b, column)) {
        return cell(a, column) <=> cell(b, column);
      }
    }
    return std::strong_ordering::equal;
  }

  void sort_rows(std::vector<uint32_t>& rows, size_t skipped) {
    const auto is_less = [&](size_t a, size_t b) { return std::is_lt(compare(a, b, skipped)); };
    if (!std::ranges::is_sorted(rows, is_less)) std::ranges::stable_sort(rows, is_less);
  }

  /// Joins the rows that differ only in this column, and returns those that are left.
  std::vector<uint32_t> fold_column(std::vector<uint32_t> rows, size_t column) {
    sort_rows(rows, column);
    std::vector<uint32_t> left;
    for (size_t first = 0, end = 0; first < rows.size(); first = end) {
      std::vector<int64_t> numbers;
      for (; end < rows.size() && std::is_eq(compare(rows[first], rows[end], column)); ++end) {
        numbers.push_back(cell(rows[end], column));
        joined_to_[rows[end]] = rows[first];
      }
      std::ranges::sort(numbers);
      numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
      if (numbers.size() > 1) cell(rows[first], column) = cell_for_set(numbers);
      left.push_back(rows[first]);
    }
    return left;
  }

  int32_t cell_for_set(const std::vector<int64_t>& numbers) {
    const std::string runs = format_runs(numbers);
    const auto [known, is_new] =
        cells_of_sets_.try_emplace(runs, -1 - static_cast<int32_t>(sets_.size()));
    if (is_new) sets_.push_back({"{" + runs + "}", numbers[0]});
    return known->second;
  }

  /// The row's pattern, or else the first of the keys that it stands for.
  std::string spell(std::span<const std::string_view> texts, size_t row, bool only_first) {
    std::string spelled(texts[0]);
    for (size_t column = 0; column < width_; ++column) {
      if (const int32_t value = cell(row, column); value >= 0) {
        spelled += std::to_string(value);
      } else {
        const NumberSet& set = sets_[-1 - value];
        spelled += only_first ? std::to_string(set.least) : set.text;
      }
      spelled += texts[column + 1];
    }
    return spelled;
  }

  size_t width_;
  std::vector<uint32_t> positions_;  ///< For each row, the position of its key in the input.
  /// The numbers, row by row. Once rows have been joined, a negative one stands for one of `sets_`.
  std::vector<int32_t> cells_;
  std::vector<uint32_t> joined_to_;
  std::vector<NumberSet> sets_;
  std::map<std::string, int32_t> cells_of_sets_;
};

struct KeyFolder::State {
  struct Series {
    std::vector<std::string_view> texts;  ///< The label comes last. They point into the map's key.
    KeySeries keys;
  };

  /// The series that has `texts`.
  Series& find_series() {
    name.clear();
    for (const std::string_view text : texts) append_sized(name, text);
    const auto [found, is_new] =
        all_series.try_emplace(name, Series{.keys = KeySeries(numbers.size())});
    for (ByteReader reader(found->first, "a series"); is_new && !reader.done();) {
      found->second.texts.push_back(reader.take_sized());
    }
    return found->second;
  }

  std::unordered_map<std::string, Series> all_series;
  Series* latest = nullptr;
  uint32_t count = 0;
  // The parts of the key that is being added.
  std::vector<std::string_view> texts;
  std::vector<int32_t> numbers;
  std::string name;
};

KeyFolder::KeyFolder() : state_(std::make_unique<State>()) {}
KeyFolder::~KeyFolder() = default;

void KeyFolder::add(std::string_view key, std::string_view label) {
  State& state = *state_;
  state.numbers.clear();
  // Neighbouring keys are mostly of one series, so the series seldom needs looking up.
  const auto is_of = [&](std::span<const std::string_view> texts) {
    return texts.back() == label && has_texts(key, texts.first(texts.size() - 1), state.numbers);
  };
  if (state.latest == nullptr || !is_of(state.latest->texts)) {
    state.texts.clear();
    state.numbers.clear();
    split_at_numbers(key, state.texts, state.numbers);
    state.texts.push_back(label);
    state.latest = &state.find_series();
  }
  state.latest->keys.add(state.count, state.numbers);
  ++state.count;
}

std::vector<FoldedKeys> KeyFolder::fold(bool lists_all) && {
  std::vector<FoldedRow> rows;
  for (auto& [name, series] : state_->all_series) series.keys.fold(series.texts, lists_all, rows);
  std::ranges::sort(rows, [](const FoldedRow& a, const FoldedRow& b) {
    return a.first_key == b.first_key ? a.keys.members[0] < b.keys.members[0]
                                      : natural_less(a.first_key, b.first_key);
  });
  std::vector<FoldedKeys> folded;
  for (FoldedRow& row : rows) folded.push_back(std::move(row.keys));
  return folded;
}

std::vector<FoldedKeys> fold_keys(std::span<const LabelledKey> keys) {
  KeyFolder folder;
  for (const LabelledKey& key : keys) folder.add(key.key, key.label);
  return std::move(folder).fold(/*lists_all=*/true);
}

std::string summarize_keys(std::span<const std::string> keys, size_t most_patterns) {
  constexpr size_t kMostPatternBytes = 160;
  KeyFolder folder;
  for (const std::string& key : keys) folder.add(key, /*label=*/"");
  std::vector<std::string> shown;
  int64_t left = std::ssize(keys);
  for (const FoldedKeys& row : std::move(folder).fold(/*lists_all=*/true)) {
    if (shown.size() == most_patterns) break;
    shown.push_back(shorten(row.pattern, kMostPatternBytes));
    left -= std::ssize(row.members);
  }
  return join(shown, ", ") + (left > 0 ? fmt::format(" and {} more", format_count(left)) : "");
}

}  // namespace shardkit
