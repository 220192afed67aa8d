/// Which of an optimizer's keys can be made up. Zeros, and a count of no steps, are the state that
/// an optimizer starts a parameter with.
#pragma once

#include <vector>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Those of `lacking` for which zeros are what an optimizer would start with. They are entries of
/// `pattern` that `source` does not have.
[[nodiscard]] std::vector<const Entry*> state_that_starts_from_zero(
    std::vector<const Entry*> lacking, const StateDict& source, const StateDict& pattern);

}  // namespace shardkit
