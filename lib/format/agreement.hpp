/// Which entries the ranks of a job must agree on. A false claim here calls a sound step damaged,
/// so an entry that nothing shows to be a parameter or a counter is taken for a buffer.
#pragma once

#include <string_view>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Sets Entry::agreement in a state dict that is as it was stored. Requires give_roles().
void mark_agreements(StateDict& state_dict);

/// Whether the profiles say that the key counts the steps of the whole job. A count within a model
/// or a data loader does not, since each rank may have its own.
[[nodiscard]] bool counts_steps_of_job(std::string_view key);

}  // namespace shardkit
