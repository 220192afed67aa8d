#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/base/runtime.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// What a preview shows in the place of a token or a password.
constexpr std::string_view kSecretMask = "<secret>";

/// For each of `entries`, which belong to `state_dict`, returns the value of a small object or of a
/// scalar, much as Python would print it, in at most `most_bytes`. Nothing for other entries, and
/// for those that are damaged. Secrets are masked.
[[nodiscard]] std::vector<std::optional<std::string>> preview_values(
    const StateDict& state_dict, std::span<const Entry* const> entries, size_t most_bytes,
    const Runtime& runtime);

/// For each entry, returns the class of a tensor that is not a plain one. Nothing for other
/// entries, and for those that are damaged.
[[nodiscard]] std::vector<std::optional<std::string>> find_subclasses(const StateDict& state_dict,
                                                                      const Runtime& runtime);

/// The value of one small entry, as preview_values() gives it. Nothing if there is no such key.
[[nodiscard]] std::optional<std::string> value_as_text(const StateDict& state_dict,
                                                       std::string_view key,
                                                       const Runtime& runtime);

}  // namespace shardkit
