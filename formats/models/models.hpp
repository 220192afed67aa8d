#pragma once

#include <memory>

#include "lib/format/models.hpp"

namespace shardkit::models {

[[nodiscard]] std::unique_ptr<Models> make_models();

}  // namespace shardkit::models
