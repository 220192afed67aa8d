#pragma once

#include <memory>

#include "lib/format/format.hpp"

namespace shardkit::safetensors {

[[nodiscard]] std::unique_ptr<Format> make_format();

}  // namespace shardkit::safetensors
