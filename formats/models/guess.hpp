/// What the keys alone tell of a model's family.
#pragma once

#include <optional>
#include <string>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

/// As Models::guess_family().
[[nodiscard]] std::optional<std::string> guess_family(const StateDict& state_dict);

/// Whether several weights have names that only a training framework gives, in whichever family.
[[nodiscard]] bool has_framework_names(const StateDict& state_dict);

}  // namespace shardkit::models
