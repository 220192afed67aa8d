/// What the keys alone tell of a model's family.
#pragma once

#include <optional>
#include <string>

#include "lib/model/checkpoint.hpp"

namespace shardkit::models {

/// As Models::guess_family().
[[nodiscard]] std::optional<std::string> guess_family(const Checkpoint& checkpoint);

/// Whether several weights have names that only a training framework gives, in whichever family.
[[nodiscard]] bool has_framework_names(const Checkpoint& checkpoint);

}  // namespace shardkit::models
