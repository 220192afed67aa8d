#include <doctest/doctest.h>

#include <random>
#include <regex>

#include "lib/transform/rename_rule.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {
namespace {

std::string renamed_by(const std::string& rule, const std::string& key) {
  return RenameRule(rule).apply(key);
}

/// Rules were first applied by std::regex, so it is the judge of what they mean.
void check_against_std_regex(const std::string& pattern, const std::string& key) {
  const std::string replacement = "<$&|$1|$02|$`|$'|$$|$9|$x>";
  CAPTURE(pattern);
  CAPTURE(key);
  CHECK(renamed_by(pattern + "=" + replacement, key) ==
        std::regex_replace(key, std::regex(pattern), replacement));
}

/// Makes patterns in which no repeated group can match the empty text.
class PatternMaker {
 public:
  std::string alternatives(int depth) {
    std::string pattern = sequence(depth);
    while (random_() % 4 == 0) pattern += "|" + sequence(depth);
    return pattern;
  }

  std::string key() {
    std::string text;
    for (size_t left = random_() % 9; left > 0; --left) text += pick({"a", "b", ".", "1", "_"});
    return text;
  }

 private:
  std::string pick(const std::vector<std::string>& choices) {
    return choices[random_() % choices.size()];
  }

  std::string character() { return pick({"a", "b", ".", "\\.", "\\d", "\\w", "[ab]", "[^.]"}); }
  std::string repeat() { return pick({"", "", "*", "+", "?", "*?", "+?", "??", "{2}", "{1,2}"}); }

  std::string item(int depth) {
    const size_t kind = random_() % 8;
    if (kind == 0) return pick({"^", "$", "\\b", "(?=a)", "(?!b)"});
    if (kind > 2 || depth == 0) return character() + repeat();
    if (kind == 1) return "(" + alternatives(depth - 1) + ")";
    return pick({"(", "(?:"}) + character() + sequence(depth - 1) + ")" + repeat();
  }

  std::string sequence(int depth) {
    std::string pattern = item(depth);
    while (random_() % 2 == 0) pattern += item(depth);
    return pattern;
  }

  std::mt19937 random_{1};
};

TEST_CASE("a rule means what it means to std::regex") {
  const std::vector<std::string> patterns = {R"(^model\.)",   R"((\w+)\.(\d+))",
                                             R"(\.(?!bias))", R"((\d)\.\1)",
                                             R"(x*)",         R"(\b)",
                                             R"($)",          R"([[:digit:]]+)",
                                             R"([[:w:]]+)",   R"([.a.])",
                                             R"([^])",        R"([]a)",
                                             R"([\w.]+?s)",   R"(s++s)",
                                             R"(\d{1}{2})",   R"(\x2e)",
                                             R"(\u002e)",     R"(\_\h\e)",
                                             R"(\Q)",         R"(\v)",
                                             R"(a|)",         R"(é)",
                                             R"(.$)",         R"((q)?_)",
                                             R"(])",          R"([\b])",
                                             R"([a\-z])",     R"([[.period.]])",
                                             R"([[=q=]])",    R"((.*)*)",
                                             R"((\w*)+)",     R"((\w*\.?)*bias)",
                                             R"((a|)+)"};
  for (const std::string& pattern : patterns) {
    for (const char* key : {"model.layers.11.1.q_proj.bias", "", "_head.loss.Q]é\v\n"}) {
      check_against_std_regex(pattern, key);
    }
  }
}

TEST_CASE("random rules mean what they mean to std::regex") {
  PatternMaker maker;
  for (int round = 0; round < 2000; ++round) {
    const std::string pattern = maker.alternatives(2);
    check_against_std_regex(pattern, maker.key());
  }
}

TEST_CASE("a group may be written with a backslash") {
  CHECK(renamed_by(R"((a)(b)=\2\10)", "ab") == "ba0");
}

TEST_CASE("a long key does not overflow the stack") {
  std::string key;
  for (int pair = 0; pair < 4000; ++pair) key += "ab";
  CHECK(renamed_by("(((a|b)))+=x", key) == "x");
}

TEST_CASE("a repeat inside a repeat gives its answer, for any number of keys") {
  RenameRule rule(R"(^(\w+\.?)+\.bias$=x)");
  const std::string weight = "model.layers.0.self_attn.q_proj.weight";
  for (int key = 0; key < 100; ++key) REQUIRE(rule.apply(weight) == weight);
  CHECK(rule.apply("model.layers.0.self_attn.q_proj.bias") == "x");
}

TEST_CASE("a rule that only endless backtracking could settle is refused") {
  const std::string key = std::string(60, 'a') + "!b";
  CHECK(mentions(error_of([&] { renamed_by(R"(^(a+)+\1b=x)", key); }), "backtracks too much"));
}

TEST_CASE("a malformed rule is refused") {
  for (const char* rule : {"(=x", "a)=x", "[a=x", "*a=x", "a\\=x", "a{2,1}=x", "(*FAIL)=x"}) {
    CAPTURE(rule);
    CHECK(mentions(error_of([&] { renamed_by(rule, "a"); }), "has a bad regular expression"));
  }
  CHECK(mentions(error_of([] { renamed_by("=x", "a"); }), "is not REGEX=TEXT"));
}

}  // namespace
}  // namespace shardkit::testing
