#pragma once

#include <memory>

#include "lib/format/format.hpp"

namespace shardkit::torch_save {

[[nodiscard]] std::unique_ptr<Format> make_format();

}  // namespace shardkit::torch_save
