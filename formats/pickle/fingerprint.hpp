#pragma once

#include <functional>
#include <string>

#include "formats/pickle/value.hpp"

namespace shardkit::pickle {

/// A digest that is equal for equal values, whatever their sharing and the order of their dicts
/// and sets. Each node is visited once. `of_persistent` gives the digest of what an id stands for.
[[nodiscard]] std::string fingerprint(Value root,
                                      const std::function<std::string(Value id)>& of_persistent);

}  // namespace shardkit::pickle
