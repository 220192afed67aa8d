/// An optimizer's groups list their parameters by name, and a job gives the settings of a group to
/// the parameters that it lists. So those values must follow --rename, which changes only keys.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "lib/format/format.hpp"
#include "lib/transform/unmatched.hpp"

namespace shardkit {

/// Returns a step's weights as the key flags show them, or null if no one part has them.
using FindWeights = std::function<std::shared_ptr<const StateDict>()>;

/// `renamed`, which `rules` made, with the new names in its optimizers' groups; nothing if none of
/// those changes. Adds the new values to `edits`, and also the keys that cannot follow. Takes a
/// rule that changes only such names out of `unmatched`. An optimizer that is a part of its own
/// gets its model from `find_weights`, if that is set.
[[nodiscard]] std::optional<StateDict> follow_renamed_parameters(const StateDict& renamed,
                                                                 std::span<const std::string> rules,
                                                                 const FindWeights& find_weights,
                                                                 Edits& edits, Unmatched& unmatched,
                                                                 const Runtime& runtime);

}  // namespace shardkit
