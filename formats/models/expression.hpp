/// The formulas of a mapping file: a small part of Python's expressions, over JSON values.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "lib/base/json.hpp"

namespace shardkit::models {

class Expression {
 public:
  /// Gives the value of a name, which may have dots in it. It throws Fault if it has none.
  using Lookup = std::function<Json(const std::string& name)>;
  struct Node;

  /// Throws Fault on bad syntax.
  explicit Expression(std::string text);

  [[nodiscard]] const std::string& text() const { return text_; }
  /// The names in it, whether or not an evaluation would come to them.
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }

  /// Throws Fault if an operator gets values that it does not take.
  [[nodiscard]] Json evaluate(const Lookup& lookup) const;

 private:
  std::string text_;
  std::vector<std::string> names_;
  std::shared_ptr<const Node> root_;
};

/// As Python's bool() has it.
[[nodiscard]] bool is_true(const Json& value);

/// As Python's repr() has it, near enough for a message.
[[nodiscard]] std::string show_value(const Json& value);

}  // namespace shardkit::models
