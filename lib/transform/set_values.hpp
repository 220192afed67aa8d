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

/// The checkpoint with a new value in each entry that the rule matches; nothing if there is none.
/// It goes by the keys before any renaming, and if none of those matches, by the keys after.
///
/// The source has passed check_index(). Its old values are read to learn their types. Throws Error
/// if an entry cannot take the value.
[[nodiscard]] std::optional<StateDict> set_values(const StateDict& source, const SetRule& rule,
                                                  const Runtime& runtime);

}  // namespace shardkit
