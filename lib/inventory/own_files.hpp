/// The files in which a step describes its own model.
#pragma once

#include <vector>

#include "lib/inventory/inventory.hpp"

namespace shardkit {

/// The side files that lie with the part, in a folder above it, or in a folder there that a profile
/// calls a model's. Each has the name that it would have in a model's folder, and of several with
/// one name the nearest counts. The search leaves the step only if a profile knows the step's path
/// as that of a part. A config from another folder than the part's must be a model's.
[[nodiscard]] std::vector<DataFile> own_files_of(const Inventory& step, const Part& part);

/// All that an export may choose from: the own files, and the other files beneath the folders that
/// hold them. A folder above the part counts only if it has a config, a tokenizer or a template.
[[nodiscard]] std::vector<DataFile> files_around(const Inventory& step, const Part& part);

}  // namespace shardkit
