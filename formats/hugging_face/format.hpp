#pragma once

#include <memory>

#include "lib/format/format.hpp"

namespace shardkit::hugging_face {

[[nodiscard]] std::unique_ptr<Format> make_format();

}  // namespace shardkit::hugging_face
