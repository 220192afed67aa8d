#pragma once

#include <memory>

#include "lib/format/format.hpp"

namespace shardkit::deepspeed {

[[nodiscard]] std::unique_ptr<Format> make_format();
[[nodiscard]] std::unique_ptr<Format> make_universal_format();

}  // namespace shardkit::deepspeed
