/// The Python attributes of a dict whose class is not `dict`, such as a module's state dict.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "formats/torch_save/nesting.hpp"

namespace shardkit::torch_save {

/// The attribute in which a state dict has the versions of its modules.
constexpr std::string_view kModuleVersions = "_metadata";

/// The names and values of the dict's attributes, in turn; null if it has none.
[[nodiscard]] pickle::Values* attribute_items(pickle::Value dict);

/// attribute_items(), without those that only repeat the item of the same name.
[[nodiscard]] pickle::Values own_attributes(pickle::Value dict);

/// The keys and values of the dict's `_metadata`; null if it has none.
[[nodiscard]] pickle::Values* module_versions_of(pickle::Value dict);

/// The name of the keyless value that the attributes of the dict at `path` are.
[[nodiscard]] std::string name_of_attributes(const NestingPath& path);

/// For each dict whose attributes hold tensors that are in no leaf: that name, and those
/// attributes.
[[nodiscard]] std::vector<std::pair<std::string, pickle::Value>> find_keyless_attributes(
    Archive& archive, std::span<const DictOfClass> dicts, std::span<const Leaf> leaves);

}  // namespace shardkit::torch_save
