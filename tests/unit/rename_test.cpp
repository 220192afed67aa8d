#include <doctest/doctest.h>

#include "lib/transform/rename.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {
namespace {

std::string renamed_by(const std::string& rule, const std::string& key) {
  return RenameRule(rule).apply(key);
}

std::string refusal_of_rule(const std::string& rule, const std::string& key = "other") {
  return error_of([&] { renamed_by(rule, key); });
}

TEST_CASE("a rule replaces every match, and leaves a key with none as it is") {
  CHECK(renamed_by(R"(^model\.=)", "model.model.wq") == "model.wq");
  CHECK(renamed_by(R"(\.=/)", "layers.0.wq") == "layers/0/wq");
  CHECK(renamed_by("^=model.", "wq") == "model.wq");
  CHECK(renamed_by("x*=-", "axb") == "-a--b-");
  CHECK(renamed_by("bias=b", "weight") == "weight");
  CHECK(renamed_by("a=b", "").empty());
  CHECK(renamed_by("a=b", "a\xff") == "b\xff");
}

TEST_CASE("a regex has PCRE2's syntax") {
  CHECK(renamed_by(R"((?<=layers\.)\d+=n)", "h1.layers.12.wq") == "h1.layers.n.wq");
  CHECK(renamed_by(R"(\.(?!bias)=_)", "a.b.bias") == "a_b.bias");
  CHECK(renamed_by(R"((\d)\.\1=$1)", "1.2.2") == "1.2");
  CHECK(renamed_by(R"((?i)\QA.B\E=c)", "a.b.axb") == "c.axb");
}

TEST_CASE("a group may be written as PCRE2, sed or Python write it") {
  for (const char* group : {"$2", "${2}", "$last", "${last}", R"(\2)", R"(\g<2>)", R"(\g<last>)"}) {
    CAPTURE(group);
    CHECK(renamed_by(fmt::format("(a)(?<last>b)=<{}>", group), "ab") == "<b>");
  }
  CHECK(renamed_by(R"((a)(b)=\2\10)", "ab") == "ba0");
  CHECK(renamed_by("(a)=$1_x${1}0$0", "a") == "a_xa0a");
}

TEST_CASE("a group that took no part in the match is empty") {
  CHECK(renamed_by("(q)?_(x)?=<$1$2>", "_") == "<>");
}

TEST_CASE("a doubled dollar or backslash stands for itself") {
  CHECK(renamed_by(R"((a)=$$1\\1\\$1)", "a") == R"($1\1\a)");
}

TEST_CASE("a group that the regex lacks is refused, even if no key matches") {
  for (const char* group : {"$2", "${2}", "$10", "$name", R"(\2)", R"(\g<2>)", R"(\g<name>)",
                            "${-1}", "$99999999999999999999"}) {
    CAPTURE(group);
    CHECK(mentions(refusal_of_rule(fmt::format("(a)={}", group)), "its regular expression lacks"));
  }
}

TEST_CASE("a dollar or backslash that names no group is refused") {
  for (const char* text : {"$", "$&", "${1", "${}", "\\", R"(\.)", R"(\g<1)", R"(\g{1})"}) {
    CAPTURE(text);
    CHECK(mentions(refusal_of_rule(fmt::format("(a)={}", text)), "names no group"));
  }
}

TEST_CASE("a long key does not overflow the stack") {
  std::string key;
  for (int pair = 0; pair < 4000; ++pair) key += "ab";
  CHECK(renamed_by("(((a|b)))+=x", key) == "x");
}

TEST_CASE("a new name past the limit of a key's length is refused") {
  CHECK(mentions(refusal_of_rule("a=bbb", std::string(3000, 'a')), "a name of 9000 bytes"));
}

TEST_CASE("keys that each backtrack a little do not use up a rule's steps") {
  RenameRule rule("^(a+)+b=x");
  // Together these keys take more steps than a rule starts with.
  const std::string key = std::string(16, 'a') + "!b";
  for (int round = 0; round < 300; ++round) REQUIRE(rule.apply(key) == key);
}

TEST_CASE("a rule that only endless backtracking could settle is refused") {
  const std::string key = std::string(60, 'a') + "!b";
  CHECK(mentions(refusal_of_rule(R"(^(a+)+\1b=x)", key), "backtracks too much"));
}

TEST_CASE("the bound on backtracking holds for a key as a whole, and not for each match") {
  std::string key;
  for (int match = 0; match < 300; ++match) key += std::string(20, 'a') + "!b";
  CHECK(mentions(refusal_of_rule("(a+)+b|!=x", key), "backtracks too much"));
}

TEST_CASE("a malformed rule is refused") {
  for (const char* rule : {"(=x", "a)=x", "[a=x", "*a=x", "a\\=x", "a{2,1}=x", "\\y=x"}) {
    CAPTURE(rule);
    CHECK(mentions(refusal_of_rule(rule), "has a bad regular expression"));
  }
  CHECK(mentions(refusal_of_rule("=x"), "is not REGEX=TEXT"));
}

}  // namespace
}  // namespace shardkit::testing
