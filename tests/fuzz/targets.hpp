#pragma once

#include <map>
#include <string>
#include <string_view>

namespace shardkit::fuzz {

/// Feeds any bytes to one parser and to what uses its result. It returns whether they were
/// accepted, and lets only unexpected exceptions out.
using Target = bool (*)(std::string_view bytes);

[[nodiscard]] const std::map<std::string, Target>& targets();

}  // namespace shardkit::fuzz
