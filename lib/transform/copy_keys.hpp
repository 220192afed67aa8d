#pragma once

#include <span>
#include <string>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

struct CopyRule {
  std::string key;
  std::string new_key;
};

/// Parses KEY=NEW_KEY. Throws Error if it is malformed.
[[nodiscard]] CopyRule parse_copy_rule(const std::string& text);

/// `selected`, with another entry over the chunks of `original`, which is one of `all`. `selected`
/// shares the storage of `all`. Throws Error if the new key is taken.
[[nodiscard]] StateDict copy_entry(const StateDict& all, const Entry& original,
                                   const StateDict& selected, const std::string& new_key);

}  // namespace shardkit
