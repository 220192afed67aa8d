#include "formats/common/garbled_names.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <optional>
#include <utility>

#include "lib/base/keys.hpp"

namespace shardkit {
namespace {

/// The byte of each text at the only position where they differ; nothing if there is no such one.
std::optional<std::pair<char, char>> only_difference(std::string_view a, std::string_view b) {
  if (a.size() != b.size()) return std::nullopt;
  const auto at = static_cast<size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
  if (at == a.size() || a.substr(at + 1) != b.substr(at + 1)) return std::nullopt;
  return std::pair(a[at], b[at]);
}

}  // namespace

bool differs_in_one_byte(std::string_view name, std::string_view known) {
  return only_difference(name, known).has_value();
}

bool differs_in_one_bit(std::string_view name, std::string_view known) {
  const auto bytes = only_difference(name, known);
  return bytes && std::has_single_bit(static_cast<unsigned char>(bytes->first ^ bytes->second));
}

bool has_plausible_width(std::string_view dtype) {
  constexpr unsigned kWidestPacked = 8;
  constexpr unsigned kWidest = 256;
  const size_t first = dtype.find_first_of("0123456789");
  if (first == std::string_view::npos || dtype[first] == '0') return false;
  unsigned bits = 0;
  std::from_chars(dtype.data() + first, dtype.data() + dtype.size(), bits);
  return bits > 0 && (bits <= kWidestPacked || (bits <= kWidest && std::has_single_bit(bits)));
}

bool is_garbled_dtype(std::string_view name, std::string_view known) {
  if (!differs_in_one_bit(name, known)) return false;
  const auto [found, wanted] = only_difference(name, known).value();
  return !is_digit(found) || !is_digit(wanted) || !has_plausible_width(name);
}

}  // namespace shardkit
