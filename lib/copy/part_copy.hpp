#pragma once

#include "lib/copy/engine.hpp"

namespace shardkit {

/// Collective. Carries out a plan for files that take only whole parts, in bounded space.
///
/// Each member fills some rounds of parts by itself. A part that still lacks a CRC when its room
/// is needed is given up, and filled again once all CRCs are known.
CopyOutcome copy_in_parts(Source& source, const CopyPlan& plan, PartFiles& files);

}  // namespace shardkit
