#pragma once

#include <span>
#include <string>

#include "lib/state_dict/state_dict.hpp"
#include "lib/transform/unmatched.hpp"

namespace shardkit {

/// The entries that match one of `include` (or all, if it is empty) and none of `exclude`, with the
/// findings that concern them. Empty containers are selected likewise. A glob that matches nothing
/// is added to `unmatched`.
[[nodiscard]] StateDict select_entries(const StateDict& source,
                                       std::span<const std::string> include,
                                       std::span<const std::string> exclude, Unmatched& unmatched);

/// The same for the keys that `is_kept` accepts, without the empty containers.
[[nodiscard]] StateDict select_keys(const StateDict& source,
                                    const std::function<bool(const std::string& key)>& is_kept);

}  // namespace shardkit
