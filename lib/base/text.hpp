/// Numbers and names as people read and type them.
#pragma once

#include <fmt/format.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/error.hpp"

namespace shardkit {

[[nodiscard]] bool is_utf8(std::string_view text);

/// `text` without the UTF-8 byte-order mark that some editors put at its start.
[[nodiscard]] std::string_view without_byte_order_mark(std::string_view text);

/// `text` without the spaces, tabs and line ends at its start and its end.
[[nodiscard]] std::string_view without_outer_blanks(std::string_view text);

/// Escapes control characters, bidirectional ones too, and invalid UTF-8, so that a name cannot
/// drive a terminal.
[[nodiscard]] std::string printable(std::string_view text);

/// JSON text with the same value, in which those controls are \u escapes.
[[nodiscard]] std::string printable_json(std::string json);

/// printable(), in single quotes.
[[nodiscard]] std::string quote(std::string_view text);

/// At most `most_bytes` of `text`, ending in "..." if any was cut.
[[nodiscard]] std::string shorten(std::string_view text, size_t most_bytes);

[[nodiscard]] std::string lower_case(std::string_view text);

/// "1.50 GiB"
[[nodiscard]] std::string format_bytes(int64_t bytes);

/// "1,024,000"
[[nodiscard]] std::string format_count(int64_t count);

/// "1 key", "2 keys"
[[nodiscard]] std::string count_of(int64_t count, std::string_view noun);

/// "[4, 2]"
[[nodiscard]] std::string format_shape(std::span<const int64_t> shape);

/// "[0:4, 2:6]". Safe for any numbers.
[[nodiscard]] std::string format_box(std::span<const int64_t> offsets,
                                     std::span<const int64_t> sizes);
[[nodiscard]] inline std::string format_box(const Box& box) {
  return format_box(box.offsets, box.sizes);
}

/// "0..3,5" for sorted, distinct numbers.
[[nodiscard]] std::string format_runs(std::span<const int64_t> numbers);

/// "error[gap] key: message"
[[nodiscard]] std::string to_string(const Finding& finding);

/// All of `text` as a decimal integer.
[[nodiscard]] std::optional<int64_t> parse_integer(std::string_view text);

/// Reads "512MiB", "1.5 GB" or "4096". K, M, G, T and P alone are binary, as in coreutils.
[[nodiscard]] std::optional<int64_t> parse_size(std::string_view text);

[[nodiscard]] std::vector<std::string> split(std::string_view text, char separator);

template <class Strings>
[[nodiscard]] std::string join(const Strings& parts, std::string_view separator) {
  std::string out;
  std::string_view before;
  for (const auto& part : parts) {
    out.append(before).append(part);
    before = separator;
  }
  return out;
}

}  // namespace shardkit
