/// A file's name or a key, taken apart into words and numbers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardkit {

/// Whatever is asked of a name is asked of its whole words, so "upscaler" has no "scaler" in it. A
/// word is a run of letters, and a capital after a small letter starts a new one. Case is ignored.
class Name {
 public:
  struct Number {
    std::int64_t value = 0;
    std::size_t begin = 0;  ///< The position of its first digit in the name.
    std::size_t end = 0;
  };

  explicit Name(std::string_view text);

  [[nodiscard]] const std::string& text() const { return text_; }
  /// The digits of a dtype, as in "bf16", are no number.
  [[nodiscard]] const std::vector<Number>& numbers() const { return numbers_; }
  [[nodiscard]] std::vector<std::int64_t> values() const;

  /// The name with `#` for each number. The names of one series share it.
  [[nodiscard]] const std::string& series() const { return series_; }
  /// The series as findings show it, with `*` for each number.
  [[nodiscard]] std::string shown_series() const;
  /// The name without its numbers and the signs before them: "rng.pt" for "rng_0.pt".
  [[nodiscard]] std::string unnumbered() const;

  /// In `pattern`, `#` stands for a number, and `*` for any text that splits no word.
  [[nodiscard]] bool matches(std::string_view pattern) const;
  [[nodiscard]] bool has_word(std::string_view word) const;
  /// Whether `words` stand just before the number, with at most one sign between.
  [[nodiscard]] bool precedes(std::string_view words, const Number& number) const;
  /// The series without the word and the sign beside it: "step-#" for "tmp-step-5" and "tmp".
  [[nodiscard]] std::string series_without(std::string_view word) const;

 private:
  std::string text_;
  std::string series_;
  std::vector<Number> numbers_;
};

}  // namespace shardkit
