/// The output layer that a config ties to the embedding.
#pragma once

#include <string_view>

#include "lib/model/checkpoint.hpp"
#include "lib/support/json.hpp"
#include "lib/support/runtime.hpp"

namespace shardkit::models {

[[nodiscard]] bool is_tied_head(std::string_view name, const Json& config);

/// Throws Error if the head should be tied and equals no other weight.
[[nodiscard]] Checkpoint without_tied_head(Checkpoint model, const Json& config,
                                           const Runtime& runtime);

}  // namespace shardkit::models
