#pragma once

#include <string>
#include <string_view>

namespace shardkit::rank_files {

/// In lower-case hex. PyTorch makes names with it; it protects nothing here.
[[nodiscard]] std::string sha1_hex(std::string_view bytes);

}  // namespace shardkit::rank_files
