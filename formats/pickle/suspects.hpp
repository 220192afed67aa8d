#pragma once

#include <span>
#include <string>
#include <vector>

#include "formats/pickle/value.hpp"

namespace shardkit::pickle {

/// The names of those `globals` that run programs or code, or touch files or the network.
/// Only the first few are returned, sorted.
[[nodiscard]] std::vector<std::string> suspect_callables(std::span<const Value> globals);

}  // namespace shardkit::pickle
