/// The fit of weights to their config: whether from_pretrained would load them as they are.
#pragma once

#include "lib/base/json.hpp"
#include "lib/base/runtime.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

/// A message for each way in which the keys and shapes of `weights` are proven not to fit, which
/// says what is most likely wrong. It reads no values.
[[nodiscard]] std::vector<std::string> find_misfits(const StateDict& weights, const Json& config);

}  // namespace shardkit::models
