#pragma once

#include <memory>

#include "lib/format/format.hpp"

namespace shardkit::rank_files {

[[nodiscard]] std::unique_ptr<Format> make_format();

}  // namespace shardkit::rank_files
