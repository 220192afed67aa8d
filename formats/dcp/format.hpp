#pragma once

#include <memory>

#include "lib/format/format.hpp"

namespace shardkit::dcp {

[[nodiscard]] std::unique_ptr<Format> make_format();

}  // namespace shardkit::dcp
