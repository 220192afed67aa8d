/// A job's working weights are its master weights, rounded. Where a part stores both, they show
/// whether the ranks' files are of one save.
#pragma once

#include "lib/check/one_save.hpp"

namespace shardkit {

/// Collective. If some ranks' master weights round to the working copies exactly, it gives a
/// `mixed-saves` for the file of each rank whose weights do not, and one for the working copies'
/// file if only some of such a rank's do not. Any other difference is one `unlike-master`. If the
/// data is damaged, it gives nothing.
[[nodiscard]] SaveCheck check_master_weights(const StateDict& stored, Comparing comparing,
                                             const Runtime& runtime);

/// A state dict of just the working copies, over the storage of `stored`.
[[nodiscard]] StateDict working_copies_of(const StateDict& stored);

}  // namespace shardkit
