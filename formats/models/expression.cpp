#include "formats/models/expression.hpp"

#include <algorithm>
#include <cmath>

#include "lib/base/errors.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/secrets.hpp"

namespace shardkit::models {

struct Expression::Node {
  /// An operator as it is spelled, or one of "value", "name", "list", "item" and "if".
  std::string_view kind;
  Json value;  ///< A literal's value, or a name.
  std::vector<Node> operands;
};

namespace {

bool is_in_word(char letter) {
  return is_digit(letter) || letter == '_' || letter == '.' || (letter >= 'a' && letter <= 'z') ||
         (letter >= 'A' && letter <= 'Z');
}

using Node = Expression::Node;

/// There is a function for each level of precedence, from the loosest to the tightest.
class ExpressionParser {
 public:
  ExpressionParser(std::string_view text, std::vector<std::string>& names)
      : scanner_(text), names_(names) {}

  Node parse_all() {
    Node root = conditional();
    scanner_.require_end();
    return root;
  }

 private:
  Node conditional() {
    Node chosen = either();
    if (!scanner_.take("if")) return chosen;
    Node condition = either();
    scanner_.require("else");
    return {.kind = "if", .operands = {std::move(condition), std::move(chosen), conditional()}};
  }

  Node chain(std::initializer_list<std::string_view> operators,
             Node (ExpressionParser::*operand)()) {
    Node left = (this->*operand)();
    while (true) {
      const auto* found = std::ranges::find_if(
          operators, [&](std::string_view word) { return scanner_.take(word); });
      if (found == operators.end()) return left;
      Node both{.kind = *found};
      both.operands.push_back(std::move(left));
      both.operands.push_back((this->*operand)());
      left = std::move(both);
    }
  }

  Node either() { return chain({"or"}, &ExpressionParser::both); }
  Node both() { return chain({"and"}, &ExpressionParser::negation); }
  Node negation() {
    return scanner_.take("not") ? Node{.kind = "not", .operands = {negation()}} : comparison();
  }

  Node comparison() {
    Node left = sum();
    if (scanner_.take("not")) {
      scanner_.require("in");
      return {.kind = "not", .operands = {{.kind = "in", .operands = {std::move(left), sum()}}}};
    }
    for (const std::string_view word : {"==", "!=", "<=", ">=", "<", ">", "in"}) {
      if (scanner_.take(word)) return {.kind = word, .operands = {std::move(left), sum()}};
    }
    return left;
  }

  Node sum() { return chain({"+", "-"}, &ExpressionParser::product); }
  Node product() { return chain({"*", "//", "%"}, &ExpressionParser::item); }

  Node item() {
    Node whole = atom();
    if (!scanner_.take("[")) return whole;
    Node index = conditional();
    scanner_.require("]");
    return {.kind = "item", .operands = {std::move(whole), std::move(index)}};
  }

  Node atom() {
    if (scanner_.take("(")) {
      Node inner = conditional();
      scanner_.require(")");
      return inner;
    }
    if (scanner_.take("[")) return list();
    if (scanner_.take("'")) return {.kind = "value", .value = scanner_.up_to('\'')};
    if (scanner_.take("None")) return {.kind = "value"};
    if (scanner_.take("True")) return {.kind = "value", .value = true};
    if (scanner_.take("False")) return {.kind = "value", .value = false};
    const std::string word = scanner_.word("a name or a value");
    if (!is_digit(word[0])) {
      names_.push_back(word);
      return {.kind = "name", .value = word};
    }
    const Json number = Json::parse(word, nullptr, /*allow_exceptions=*/false);
    if (!number.is_number()) throw_damage("{} is no number", quote(word));
    return {.kind = "value", .value = number};
  }

  Node list() {
    Node made{.kind = "list"};
    while (!scanner_.take("]")) {
      if (!made.operands.empty()) scanner_.require(",");
      made.operands.push_back(conditional());
    }
    return made;
  }

  Scanner scanner_;
  std::vector<std::string>& names_;
};

[[noreturn]] void throw_operands(std::string_view kind, const Json& left, const Json& right) {
  throw_damage("{} {} {} has no value", show_value(left), kind, show_value(right));
}

/// Counts are never negative, so division need not round as Python's does below zero.
Json calculate(std::string_view kind, const Json& left, const Json& right) {
  constexpr int64_t kLargest = int64_t{1} << 31;
  const auto is_small_integer = [](const Json& value) {
    return value.is_number_integer() && std::abs(value.get<double>()) <= kLargest;
  };
  if (!is_small_integer(left) || !is_small_integer(right)) throw_operands(kind, left, right);
  const auto a = left.get<int64_t>();
  const auto b = right.get<int64_t>();
  if (kind == "+") return a + b;
  if (kind == "-") return a - b;
  if (kind == "*") return a * b;
  if (a < 0 || b <= 0) throw_operands(kind, left, right);
  return kind == "//" ? a / b : a % b;
}

Json combine(std::string_view kind, const Json& left, const Json& right) {
  if (kind == "==") return left == right;
  if (kind == "!=") return left != right;
  if (kind == "item") {
    if (!right.is_number_integer()) throw_operands(kind, left, right);
    return left.is_array() && right.get<size_t>() < left.size() ? left[right.get<size_t>()]
                                                                : Json();
  }
  if (kind == "in") {
    if (!right.is_array()) throw_operands(kind, left, right);
    return std::find(right.begin(), right.end(), left) != right.end();
  }
  if (kind[0] != '<' && kind[0] != '>') return calculate(kind, left, right);
  if (!left.is_number() || !right.is_number()) throw_operands(kind, left, right);
  if (left == right) return kind.ends_with('=');
  const bool is_less = left < right;
  return kind.starts_with('<') ? is_less : !is_less;
}

Json evaluate_node(const Node& node, const Expression::Lookup& lookup) {
  const auto operand = [&](size_t i) { return evaluate_node(node.operands[i], lookup); };
  if (node.kind == "value") return node.value;
  if (node.kind == "name") return lookup(node.value.get_ref<const std::string&>());
  if (node.kind == "not") return !is_true(operand(0));
  if (node.kind == "if") return operand(is_true(operand(0)) ? 1 : 2);
  if (node.kind == "list") {
    Json items = Json::array();
    for (size_t i = 0; i < node.operands.size(); ++i) items.push_back(operand(i));
    return items;
  }
  Json left = operand(0);
  if (node.kind == "or") return is_true(left) ? left : operand(1);
  if (node.kind == "and") return is_true(left) ? operand(1) : left;
  return combine(node.kind, left, operand(1));
}

}  // namespace

void Scanner::skip_blanks() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n"), rest_.size()));
}

void Scanner::throw_expected(std::string_view wanted) const {
  constexpr size_t kLongestShown = 20;
  if (rest_.empty()) throw_damage("{} is missing at the end", wanted);
  throw_damage("{} is expected at {}", wanted, quote(shorten(rest_, kLongestShown)));
}

bool Scanner::take(std::string_view token) {
  skip_blanks();
  if (!rest_.starts_with(token)) return false;
  const bool goes_on = rest_.size() > token.size() && is_in_word(rest_[token.size()]);
  if (is_in_word(token.back()) && goes_on) return false;
  rest_.remove_prefix(token.size());
  return true;
}

void Scanner::require(std::string_view token) {
  if (!take(token)) throw_expected(quote(token));
}

void Scanner::require_end() {
  skip_blanks();
  if (!rest_.empty()) throw_expected("the end");
}

std::string Scanner::word(std::string_view wanted) {
  skip_blanks();
  std::string found(rest_.begin(), std::ranges::find_if_not(rest_, is_in_word));
  if (found.empty()) throw_expected(wanted);
  rest_.remove_prefix(found.size());
  return found;
}

std::string Scanner::up_to(char end) {
  const size_t length = rest_.find(end);
  if (length == std::string_view::npos) throw_damage("{} is missing", quote({&end, 1}));
  std::string found(rest_.substr(0, length));
  rest_.remove_prefix(length + 1);
  return found;
}

Expression::Expression(std::string text, bool takes_defaults)
    : text_(std::move(text)), takes_defaults_(takes_defaults) {
  // The limit on the length also bounds the depth of the parser's and the evaluator's calls.
  constexpr size_t kLongest = 400;
  if (text_.size() > kLongest) throw_damage("a formula has more than {} characters", kLongest);
  try {
    root_ = std::make_shared<Node>(ExpressionParser(text_, names_).parse_all());
  } catch (const Fault& fault) {
    throw_damage("in {}, {}", quote(text_), fault.what());
  }
}

Json Expression::evaluate(const Lookup& lookup) const { return evaluate_node(*root_, lookup); }

Json member_at(const Json& root, const std::string& path) {
  const Json* value = &root;
  const std::vector<std::string> steps = split(path, '.');
  for (size_t i = 1; i < steps.size(); ++i) {
    if (!value->is_object() || !value->contains(steps[i])) return {};
    value = &(*value)[steps[i]];
  }
  return *value;
}

bool is_true(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number()) return value.get<double>() != 0;
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !value.empty();
}

std::string show_value(const Json& value) {
  constexpr size_t kLongest = 60;
  if (value.is_null()) return "None";
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  if (value.is_string()) {
    return shorten(dump_json(mask_secrets_in(value.get_ref<const std::string&>())), kLongest);
  }
  std::string text = dump_json(value);
  remove_secrets(text);
  return shorten(text, kLongest);
}

}  // namespace shardkit::models
