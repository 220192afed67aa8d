/// The formulas of a mapping file, which are a subset of Python's expressions over JSON values, and
/// the scanner that they share with the notation for tensors.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "lib/base/json.hpp"

namespace shardkit::models {

/// Takes the words and signs of a formula or a shape from left to right, and skips the blanks
/// between them. Throws Fault if something that is required is not there.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  /// Consumes `token` if it comes next, and is not just the start of a longer word.
  bool take(std::string_view token);
  void require(std::string_view token);
  void require_end();

  /// Takes a word of letters, digits, underscores and dots. If none comes next, the message says
  /// that `wanted` was expected.
  std::string word(std::string_view wanted);
  /// Returns the text before the next `end`, and consumes both.
  std::string up_to(char end);

 private:
  void skip_blanks();
  [[noreturn]] void throw_expected(std::string_view wanted) const;

  std::string_view rest_;
};

class Expression {
 public:
  /// Gives the value of a name, which may have dots in it. Throws Fault if the name has no value.
  using Lookup = std::function<Json(const std::string& name)>;
  struct Node;

  /// Throws Fault on bad syntax.
  explicit Expression(std::string text, bool takes_defaults = false);

  /// Whether a member that the config leaves out has transformers' default here, and not None.
  [[nodiscard]] bool takes_defaults() const { return takes_defaults_; }
  [[nodiscard]] const std::string& text() const { return text_; }
  /// The names in the formula, whether or not an evaluation would reach them.
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }

  /// Throws Fault if an operator gets values that it does not take.
  [[nodiscard]] Json evaluate(const Lookup& lookup) const;

 private:
  std::string text_;
  bool takes_defaults_;
  std::vector<std::string> names_;
  std::shared_ptr<const Node> root_;
};

/// `path` is "config.a.b" or the like, whose first step `root` stands for. What is absent is None.
[[nodiscard]] Json member_at(const Json& root, const std::string& path);

/// Whether Python's bool() of the value would be True.
[[nodiscard]] bool is_true(const Json& value);

/// Spells the value roughly as Python's repr() does, and without its secrets, for a message.
[[nodiscard]] std::string show_value(const Json& value);

}  // namespace shardkit::models
