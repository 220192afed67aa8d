#pragma once

#include <string>
#include <string_view>

namespace shardkit {

/// The PCRE2 pattern that means what `pattern` means to std::regex. It has a callout wherever
/// backtracking can resume, so that the caller can count the steps. Bad syntax is left for PCRE2 to
/// report.
[[nodiscard]] std::string to_pcre2_syntax(std::string_view pattern);

}  // namespace shardkit
