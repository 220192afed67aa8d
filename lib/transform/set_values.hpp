#pragma once

#include <optional>
#include <string>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

struct SetRule {
  std::string glob;
  std::string json;
};

/// Parses GLOB=JSON. Throws Error if it is malformed.
[[nodiscard]] SetRule parse_set_rule(const std::string& text);

/// The keys that the rule matches. It goes by the keys before any renaming, and if none of those
/// matches, by the keys after.
[[nodiscard]] std::vector<std::string> keys_to_set(const StateDict& source, const SetRule& rule);

/// `source`, which has passed check_index(), with the rule's value under each of `keys`. The old
/// values are read to learn their types. Throws Error if an entry cannot take the value.
[[nodiscard]] StateDict set_values(const StateDict& source, std::span<const std::string> keys,
                                   const SetRule& rule, const Runtime& runtime);

}  // namespace shardkit
