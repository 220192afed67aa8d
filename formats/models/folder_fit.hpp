/// The fit of a folder's weights to the config beside them, as a check of the folder.
#pragma once

#include "lib/base/runtime.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

/// Implements Models::check_fit(), which states the contract.
[[nodiscard]] std::vector<Finding> check_folder_fit(const StateDict& stored, bool reads_values,
                                                    const Runtime& runtime);

}  // namespace shardkit::models
