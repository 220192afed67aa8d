/// A module's state dict has the attribute `_metadata`, with the version of each submodule under
/// its name. A module that finds none takes its keys for those of its first version, and may reset
/// them.
#pragma once

#include <functional>
#include <optional>

#include "formats/torch_save/nesting.hpp"

namespace shardkit::torch_save {

/// The path that a leaf has in the output; nothing if it is left out.
using NewPathOf = std::function<std::optional<NestingPath>(const Leaf&)>;

/// Gives the versions of `dict`, which is to lie at `new_path`, the new names of their modules, and
/// removes those of the modules that are gone. `leaves` are all those of its file.
void follow_modules(const DictOfClass& dict, std::span<const Leaf> leaves,
                    const NestingPath& new_path, pickle::Document& document,
                    const NewPathOf& new_path_of);

/// Does so for each dict of a file in which the dicts stay where they are.
void follow_modules(Archive& archive, const NestingPath& prefix, const NewPathOf& new_path_of);

}  // namespace shardkit::torch_save
