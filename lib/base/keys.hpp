/// Ordering, matching and abbreviating keys.
#pragma once

#include <cctype>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardkit {

[[nodiscard]] constexpr bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

[[nodiscard]] inline bool is_letter(char letter) {
  return std::isalpha(static_cast<unsigned char>(letter)) != 0;
}

/// Orders runs of digits by value: "step-9" comes before "step-10".
[[nodiscard]] bool natural_less(std::string_view left, std::string_view right);

/// A shell glob whose `*` crosses dots and slashes. A key always matches its own spelling.
[[nodiscard]] bool glob_matches(const std::string& glob, const std::string& key);

/// Whether a glob can match anything but its own spelling.
[[nodiscard]] inline bool has_wildcards(std::string_view glob) {
  return glob.find_first_of("*?[\\") != std::string_view::npos;
}

/// The numbers that `name` has where `pattern` has `#`; empty if it does not match.
[[nodiscard]] std::vector<int64_t> match_numbers(std::string_view pattern, std::string_view name);

/// The lowest number from 0 that `numbers` skips; nothing if it skips none. They are sorted and
/// distinct.
template <class Numbers>
[[nodiscard]] std::optional<int64_t> first_hole(const Numbers& numbers) {
  int64_t expected = 0;
  for (const int64_t number : numbers) {
    if (number != expected) return expected;
    ++expected;
  }
  return std::nullopt;
}

/// "; did you mean 'a' or 'b'?", or nothing if no candidate is near.
[[nodiscard]] std::string did_you_mean(std::string_view typed,
                                       std::span<const std::string_view> candidates);

/// "; the keys beneath it are 'glob.*'" if `key` is one of those, and else nothing.
[[nodiscard]] std::string subtree_hint(const std::string& glob, const std::string& key);

struct LabelledKey {
  std::string key;
  std::string label;  ///< Only keys with equal labels fold together.
};

struct FoldedKeys {
  std::string pattern;          ///< Printable, such as "layers.{0..31}.wq".
  std::vector<size_t> members;  ///< Positions in the input.
};

/// Folds keys that differ only in their numbers. A pattern stands for exactly its members.
/// The result is in natural order.
[[nodiscard]] std::vector<FoldedKeys> fold_keys(std::span<const LabelledKey> keys);

/// Does what fold_keys() does for keys that come one by one, and keeps only their numbers.
class KeyFolder {
 public:
  KeyFolder();
  ~KeyFolder();

  void add(std::string_view key, std::string_view label);
  /// Without `lists_all`, each pattern lists only the first of its members.
  [[nodiscard]] std::vector<FoldedKeys> fold(bool lists_all) &&;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The first few folded patterns, for a message.
[[nodiscard]] std::string summarize_keys(std::span<const std::string> keys,
                                         size_t most_patterns = 4);

}  // namespace shardkit
