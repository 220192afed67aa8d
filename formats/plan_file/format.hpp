#pragma once

#include <memory>

#include "lib/format/format.hpp"

namespace shardkit::plan_file {

[[nodiscard]] std::unique_ptr<Format> make_format();

}  // namespace shardkit::plan_file
