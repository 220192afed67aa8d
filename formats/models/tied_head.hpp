/// The output layer that a config ties to the embedding.
#pragma once

#include <string_view>

#include "lib/base/json.hpp"
#include "lib/base/runtime.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

[[nodiscard]] bool is_tied_head(std::string_view name, const Json& config);

/// Throws Error if the head should be tied and equals no other weight.
[[nodiscard]] StateDict without_tied_head(StateDict model, const Json& config,
                                          const Runtime& runtime);

}  // namespace shardkit::models
