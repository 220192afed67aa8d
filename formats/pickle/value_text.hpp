/// Decoded values as text for people and scripts, and new values from the text that they give.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "formats/pickle/value.hpp"
#include "lib/base/limits.hpp"

namespace shardkit::pickle {

/// Gives a short description to use in place of a value's structure, such as that of a tensor.
using Abbreviate = std::function<std::optional<std::string>(Value)>;

/// Spells a value much as Python's repr() does, cut at `most_bytes`, which also bounds the work.
[[nodiscard]] std::string to_repr(Value value, size_t most_bytes,
                                  const Abbreviate& abbreviate = {});

/// As to_repr(), but with a mask for each string that is a secret by its name, be that `key` or a
/// name within the value.
[[nodiscard]] std::string to_masked_repr(Value value, std::string_view key, size_t most_bytes,
                                         const Abbreviate& abbreviate);

/// Spells a value as JSON, as docs/json.md describes. Throws a `limit` Fault on a cycle or
/// excessive sharing.
[[nodiscard]] std::string to_json_text(Value value, WorkBudget& budget,
                                       const Abbreviate& abbreviate = {});

/// The value that `json` spells, in the Python types of `old`: a float stays a float and a tuple a
/// tuple, at any depth. Only a fraction makes a float of an int. Where `old` is None, each JSON
/// type becomes its usual Python one. If the two are of different kinds, throws a Fault that says
/// which kind is wanted.
[[nodiscard]] Value value_from_json(Value old, std::string_view json, Document& document);

}  // namespace shardkit::pickle
