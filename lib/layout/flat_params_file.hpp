#pragma once

#include <string>
#include <vector>

#include "lib/layout/flat_params.hpp"

namespace shardkit {

/// Reads a --flat-params file; docs/formats.md describes it. Throws an Error that names the file.
[[nodiscard]] std::vector<FlatUnit> parse_flat_params(const std::string& name,
                                                      std::string_view text);

}  // namespace shardkit
