/// Non-tensor values and scalars, decoded for people.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/model/checkpoint.hpp"
#include "lib/support/runtime.hpp"

namespace shardkit {

/// By entry: the value of a small object or of a scalar, much as Python would print it, in at most
/// `most_bytes`. Nothing for other entries, and for those that cannot be read.
[[nodiscard]] std::vector<std::optional<std::string>> preview_values(const Checkpoint& checkpoint,
                                                                     size_t most_bytes,
                                                                     const Runtime& runtime);

/// An object's whole value as JSON text, with its CRCs checked. Throws DamagedError.
[[nodiscard]] std::string read_object_json(const Checkpoint& checkpoint, const Entry& entry,
                                           const Runtime& runtime);

}  // namespace shardkit
