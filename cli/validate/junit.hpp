/// A validation as JUnit XML.
#pragma once

#include <functional>
#include <string>

#include "shardkit/validate.hpp"

namespace shardkit::cli {

constexpr std::string_view kXmlStart = "<?xml";

/// The document has a test case for each finding, which is a failure if `fails` returns true for
/// it.
[[nodiscard]] std::string junit_of_report(std::string_view path, const ValidationReport& report,
                                          const std::function<bool(const Finding&)>& fails);

/// The document for a checkpoint that could not be judged.
[[nodiscard]] std::string junit_of_error(std::string_view path, const Error& error);

}  // namespace shardkit::cli
