#pragma once

#include <string_view>

namespace shardkit::fuzz {

/// Parses a mapping file, and works out each of its dialects for a small model. Throws Error if
/// the file is refused.
void apply_mapping(std::string_view text);

}  // namespace shardkit::fuzz
