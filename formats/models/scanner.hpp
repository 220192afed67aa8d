#pragma once

#include <string>
#include <string_view>

namespace shardkit::models {

/// Takes the words and signs of a formula or a shape from left to right, and skips the blanks
/// between them. What it does not find where it must throws Fault.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  /// Passes `token` if it comes next, and is not just the start of a longer word.
  bool take(std::string_view token);
  void require(std::string_view token);
  void require_end();

  /// Letters, digits, underscores and dots. `wanted` is for the message if there are none.
  std::string word(std::string_view wanted);
  /// All before the next `end`, which it passes too.
  std::string up_to(char end);

 private:
  void skip_blanks();
  [[noreturn]] void throw_expected(std::string_view wanted) const;

  std::string_view rest_;
};

}  // namespace shardkit::models
