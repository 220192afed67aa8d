#pragma once

#include <string_view>

#include "formats/pickle/value.hpp"

namespace shardkit::pickle {

/// The value that `json` spells, in the Python types of `old`: a float stays a float and a tuple a
/// tuple, at any depth. In the place of None, each JSON type becomes its usual Python one. Throws a
/// Fault, which says what is wanted, if the two are of different kinds.
[[nodiscard]] Value value_like(Value old, std::string_view json, Document& document);

}  // namespace shardkit::pickle
