/// The files in which a step describes its own model.
#pragma once

#include <vector>

#include "lib/inventory/inventory.hpp"

namespace shardkit {

/// The side files that lie with the part, in a folder above it, or in a folder there that a profile
/// calls a model's. Each has the name that it would have in a model's folder, and of several with
/// one name the nearest counts.
[[nodiscard]] std::vector<DataFile> own_files_of(const Inventory& step, const Part& part);

}  // namespace shardkit
