/// An optimizer's groups list their parameters by name, and a job gives the settings of a group to
/// the parameters that it lists. So those values must follow --rename, which changes only keys.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "lib/format/format.hpp"

namespace shardkit {

/// `renamed`, which `rules` made, with the new names in its optimizers' groups; nothing if none of
/// those changes. Adds the new values to `edits`, and also the keys that cannot follow.
[[nodiscard]] std::optional<StateDict> follow_renamed_parameters(const StateDict& renamed,
                                                                 std::span<const std::string> rules,
                                                                 Edits& edits,
                                                                 const Runtime& runtime);

}  // namespace shardkit
