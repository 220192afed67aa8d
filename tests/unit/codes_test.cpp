#include <doctest/doctest.h>

#include <map>
#include <regex>

#include "lib/base/text.hpp"
#include "lib/io/file.hpp"
#include "lib/state_dict/findings.hpp"
#include "shardkit/error.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {
namespace {

std::string_view level_in_docs(FindingLevel level) {
  switch (level) {
    case FindingLevel::opening: return "any command";
    case FindingLevel::metadata: return "metadata";
    case FindingLevel::headers: return "`--quick`";
    case FindingLevel::deep: return "default";
    case FindingLevel::finite: return "`--finite`";
    case FindingLevel::against: return "`--against`";
    case FindingLevel::reading: return "`get`";
    case FindingLevel::writing: break;
  }
  return "writing";
}

/// Each code of the page, with the heading that it stands under and its level.
std::map<std::string, std::string> documented_codes() {
  const std::regex row(R"(\| `([a-z-]+)` \| ([^|]+) \|.*)");
  std::map<std::string, std::string> codes;
  std::string heading;
  for (const std::string& line :
       split(read_text_file(SHARDKIT_TESTS_DIR "/../docs/findings.md"), '\n')) {
    if (line.starts_with("## ")) heading = line;
    std::smatch cells;
    if (std::regex_match(line, cells, row)) codes[cells[1]] += heading + ", " + cells[2].str();
  }
  return codes;
}

TEST_CASE("many warnings hide no error of the same code") {
  Findings part;
  for (int i = 0; i < 150; ++i) part.add(as_warning(make_finding(Code::replica_mismatch, {})));
  Findings step;
  step.add(part);
  step.add(make_finding(Code::replica_mismatch, {}));
  CHECK(step.has_errors());
  CHECK(step.listed().size() == 101);
  CHECK(step.totals().at("replica-mismatch") == 151);
}

TEST_CASE("docs/findings.md lists each code of the table once, with its severity and level") {
  std::map<std::string, std::string> documented = documented_codes();
  CHECK(documented.size() == finding_codes().size());
  for (const FindingCode& code : finding_codes()) {
    INFO(code.name);
    constexpr std::array kHeadings = {"## Errors", "## Warnings", "## Notes"};
    const char* heading =
        code.is_loss ? "## Losses" : kHeadings.at(static_cast<size_t>(code.severity));
    CHECK(documented[std::string(code.name)] ==
          fmt::format("{}, {}", heading, level_in_docs(code.level)));
  }
}

TEST_CASE("every error and every loss says what to do next") {
  for (const FindingCode& code : finding_codes()) {
    INFO(code.name);
    const bool is_mere_warning = code.severity == Severity::warning && !code.is_loss;
    CHECK((is_mere_warning || !code.next_step.empty()));
  }
}

TEST_CASE("a code that is not in the table is named") {
  CHECK(find_finding_code("gaps") == nullptr);
  CHECK(error_of([] { static_cast<void>(code_of({.code = "gaps"})); }) ==
        "'gaps' is no finding code");
}

}  // namespace

}  // namespace shardkit::testing
