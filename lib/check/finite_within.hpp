/// Looking for NaN and infinity in the tensors that objects and foreign tensors are made of.
#pragma once

#include <span>

#include "lib/read/source.hpp"

namespace shardkit {

/// Collective. Gives the leader at most one finding for each of `entries`: `non-finite`, damage, or
/// `unreadable` where some floats could not be looked at. The source has been scanned, and has
/// learnt their forms.
void check_finite_within(Source& source, std::span<const Entry* const> entries, Findings& findings);

}  // namespace shardkit
