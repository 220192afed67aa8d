#include "cli/validate/junit.hpp"

#include "lib/base/text.hpp"
#include "shardkit/error.hpp"

namespace shardkit::cli {
namespace {

std::string xml_text(std::string_view text) {
  std::string out;
  for (const char letter : printable(text)) {
    const bool is_markup = std::string_view("<>&\"").find(letter) != std::string_view::npos;
    out += is_markup ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return out;
}

std::string junit_case(std::string_view suite, std::string_view name, std::string_view body) {
  return fmt::format("    <testcase classname=\"{}\" name=\"{}\">{}</testcase>\n", xml_text(suite),
                     xml_text(name), body);
}

struct JunitCounts {
  int64_t tests = 0;
  int64_t failures = 0;
  int64_t errors = 0;
};

std::string junit_document(std::string_view suite, JunitCounts counts, std::string_view cases) {
  return fmt::format(
      "{} version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  <testsuite name=\"shardkit "
      "validate {}\" tests=\"{}\" failures=\"{}\" errors=\"{}\">\n{}  "
      "</testsuite>\n</testsuites>\n",
      kXmlStart, xml_text(suite), counts.tests, counts.failures, counts.errors, cases);
}

}  // namespace

std::string junit_of_report(std::string_view path, const ValidationReport& report,
                            const std::function<bool(const Finding&)>& fails) {
  std::string cases = report.ok ? junit_case(path, "validate", "") : "";
  int64_t failures = 0;
  for (const Finding& finding : report.findings) {
    const std::string text = xml_text(to_string(finding));
    failures += fails(finding) ? 1 : 0;
    cases += junit_case(
        path, fmt::format("{} {}", finding.code, finding.key.value_or(finding.file.value_or(""))),
        fails(finding) ? fmt::format(R"(<failure type="{}" message="{}">{}</failure>)",
                                     finding.code, text, xml_text(code_of(finding).next_step))
                       : fmt::format("<system-out>{}</system-out>", text));
  }
  const int64_t tests = std::ssize(report.findings) + (report.ok ? 1 : 0);
  return junit_document(path, {.tests = tests, .failures = failures}, cases);
}

std::string junit_of_error(std::string_view path, const Error& error) {
  const std::string body = fmt::format("<error message=\"{}\"/>", xml_text(error.what()));
  return junit_document(path, {.tests = 1, .errors = 1}, junit_case(path, "validate", body));
}

}  // namespace shardkit::cli
