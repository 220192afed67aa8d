/// What has most likely gone wrong where weights do not fit their model, and what to do about it.
#pragma once

#include <string>

#include "formats/models/weights.hpp"

namespace shardkit::models {

[[nodiscard]] std::string_view cause_of_other_shape(const Shape& stored, const Shape& wanted);

/// The cause of what `fit` lacks. `config_path` is empty unless a base's weights gave the names.
[[nodiscard]] std::string cause_of_missing(const Fit& fit, const std::string& config_path);

}  // namespace shardkit::models
