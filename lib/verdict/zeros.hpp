/// Telling the zeros that took the place of trained values from those that a sound job has:
/// padding, matrices that start at zero, and an optimizer's state for what never had a gradient.
#pragma once

#include "lib/check/zero_chunks.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit {

/// Adds at most one `zeros` warning, since one lost range or rank shows in many matrices.
/// `matrices` are entries of `state_dict`.
void warn_of_zeros(const StateDict& state_dict, std::span<const MatrixZeros> matrices,
                   Findings& findings);

}  // namespace shardkit
