/// UTF-16 text, which Windows PowerShell makes of any output that is sent to a file.
#pragma once

#include <string>
#include <string_view>

namespace shardkit {

/// Whether `bytes` start with the byte-order mark of UTF-16, in either order.
[[nodiscard]] bool starts_as_utf16(std::string_view bytes);

/// Requires starts_as_utf16(). The mark is dropped, and a lone surrogate becomes U+FFFD.
[[nodiscard]] std::string utf16_to_utf8(std::string_view bytes);

}  // namespace shardkit
