#pragma once

#include <optional>
#include <string>

namespace shardkit {

/// Why Python's json module would refuse the text; nothing if it would load it. Python accepts NaN
/// and Infinity, repeated names and lone surrogates, but no comments. A log with one document on
/// each line passes too.
[[nodiscard]] std::optional<std::string> find_json_fault(std::string text);

}  // namespace shardkit
