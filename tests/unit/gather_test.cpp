#include <doctest/doctest.h>

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit::testing {
namespace {

template <class T>
T sent(T value) {
  return wire::decode<T>(wire::encode(value));
}

TEST_CASE("nested containers arrive as they were sent") {
  using Nested = std::map<std::string, std::vector<std::pair<int, std::optional<std::string>>>>;
  const Nested value{{"", {}}, {std::string("a\0b", 3), {{-1, std::nullopt}, {2, ""}, {3, "x"}}}};
  CHECK((sent(value) == value));
}

TEST_CASE("findings arrive with every field, and with the counts of those that are not listed") {
  Findings findings;
  findings.add(make_finding(Code::gap, {.key = "",
                                        .file = "f",
                                        .message = "m",
                                        .region = Box{{1, 2}, {3, 4}},
                                        .bytes = ByteRange{5, 6}}));
  for (int i = 0; i < 150; ++i) findings.add(make_finding(Code::dropped, {}));

  const Findings arrived = sent(findings);
  CHECK(arrived.totals() == std::map<std::string, int64_t>{{"dropped", 150}, {"gap", 1}});
  REQUIRE(arrived.listed().size() == 101);
  const Finding& gap = arrived.listed()[0];
  CHECK(to_string(gap) == "error[gap] '' in f: m");
  CHECK(gap.region == Box{{1, 2}, {3, 4}});
  CHECK(std::pair(gap.bytes.value().offset, gap.bytes.value().length) ==
        std::pair<int64_t, int64_t>(5, 6));
  CHECK(to_string(arrived.listed()[1]) == "warning[dropped]: ");
}

}  // namespace

}  // namespace shardkit::testing
