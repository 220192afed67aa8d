#pragma once

#include "lib/layout/layout.hpp"
#include "lib/layout/layout_file.hpp"

namespace shardkit {

/// Places each entry by the first rule that matches it. Throws an Error that names the file, the
/// rule and the cause.
[[nodiscard]] Layout apply_layout_file(const LayoutFile& file, const StateDict& state_dict,
                                       Findings& warnings);

}  // namespace shardkit
