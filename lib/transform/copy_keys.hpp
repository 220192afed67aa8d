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

/// `selected`, and for each rule whose key `all` has, another entry over the same chunks.
/// `selected` shares the storage of `all`. Throws Error if a new key is taken.
[[nodiscard]] StateDict copy_entries(const StateDict& all, const StateDict& selected,
                                     std::span<const std::string> rules);

/// Throws Error unless the key of each rule is in one of the checkpoints, of which there is at
/// least one.
void require_keys_to_copy(std::span<const StateDict* const> state_dicts,
                          std::span<const std::string> rules);

}  // namespace shardkit
