#pragma once

#include "lib/format/format.hpp"

namespace shardkit {

/// The format that the options ask for. Throws Error if it cannot be written from `source`, or
/// cannot follow one of the other options.
[[nodiscard]] const Format& choose_target_format(const StateDict& source,
                                                 const ConvertOptions& options,
                                                 const Runtime& runtime);

}  // namespace shardkit
