#pragma once

#include <functional>
#include <optional>
#include <string>

#include "formats/pickle/value.hpp"
#include "lib/base/limits.hpp"

namespace shardkit::pickle {

/// Gives a short description to use in place of a value's structure, such as that of a tensor.
using Abbreviate = std::function<std::optional<std::string>(Value)>;

/// Much as Python's repr(), cut at `most_bytes`, which also bounds the work.
[[nodiscard]] std::string to_repr(Value value, size_t most_bytes,
                                  const Abbreviate& abbreviate = {});

/// JSON text, as docs/json.md describes it. Throws a `limit` Fault on a cycle or excessive sharing.
[[nodiscard]] std::string to_json_text(Value value, WorkBudget& budget,
                                       const Abbreviate& abbreviate = {});

}  // namespace shardkit::pickle
