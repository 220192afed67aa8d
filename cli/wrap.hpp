#pragma once

#include <string>
#include <string_view>

namespace shardkit::cli {

/// The columns that `text` takes on a terminal.
[[nodiscard]] size_t display_width(std::string_view text);

/// Breaks lines at spaces, but not inside a shape or a box. The text starts in column `indent`, as
/// its further lines will.
[[nodiscard]] std::string wrap(std::string_view text, size_t width, size_t indent);

}  // namespace shardkit::cli
