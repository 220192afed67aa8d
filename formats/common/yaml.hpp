/// YAML, as far as it holds what JSON can.
#pragma once

#include <string>
#include <string_view>

#include "lib/base/json.hpp"

namespace shardkit {

/// The first document, or null if there is none. Members keep their order, aliases and merges are
/// resolved, and tags are ignored. Throws Fault on bad syntax, or on excessive nesting or size.
[[nodiscard]] Json parse_yaml(std::string_view text);

/// Prints an object whose names need no quotes, so that PyYAML loads the same values.
[[nodiscard]] std::string dump_yaml(const Json& object);

}  // namespace shardkit
