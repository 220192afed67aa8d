/// Counts of steps show whether the ranks' files are of one save.
#pragma once

#include "lib/check/one_save.hpp"

namespace shardkit {

/// Collective. Gives a `mixed-saves` for each file that has another value of a counter than most
/// ranks have, and an `uneven-steps` for each file whose parameters are all at another step than
/// those of the other files. A counter that is damaged is passed over.
[[nodiscard]] SaveCheck check_counters(const StateDict& stored, const Runtime& runtime);

}  // namespace shardkit
