#include "lib/base/json.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// Takes no notice of values, and so needs no memory for them.
class SyntaxListener final : public nlohmann::json_sax<nlohmann::json> {
 public:
  std::optional<size_t> fault_position;

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return true; }
  bool key(string_t& /*name*/) override { return true; }
  bool end_object() override { return true; }
  bool start_array(size_t /*size*/) override { return true; }
  bool end_array() override { return true; }
  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    fault_position = position;
    return false;
  }
};

/// Rewrites the string that starts at `at`, and returns the position of its closing quote.
size_t respell_string(std::string& text, size_t at) {
  for (++at; at < text.size() && text[at] != '"'; ++at) {
    if (text[at] != '\\') continue;
    ++at;
    // An escape that starts with D may be a lone surrogate.
    if (text.compare(at, 2, "ud") == 0 || text.compare(at, 2, "uD") == 0) text[at + 1] = '0';
  }
  return at;
}

/// Turns what only Python accepts into strict JSON of the same length, so that positions hold.
void respell_as_strict_json(std::string& text) {
  constexpr std::array<std::string_view, 3> kWords = {"NaN", "Infinity", "-Infinity"};
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      at = respell_string(text, at);
    } else if ((letter == 'e' || letter == 'E') && at > 0 && is_digit(text[at - 1])) {
      // Python reads a number that is too large for a double as infinity.
      if (text[at + 1] == '+') ++at;
      while (is_digit(text[at + 1])) text[++at] = '0';
    } else if (letter == 'N' || letter == 'I' || letter == '-') {
      for (const std::string_view word : kWords) {
        if (text.compare(at, word.size(), word) == 0) {
          text.replace(at, word.size(), fmt::format("{:{}}", "[]", word.size()));
        }
      }
    }
  }
}

/// The number of bytes up to and with the first that is wrong; nothing if there is none.
std::optional<size_t> fault_position(std::string_view text) {
  SyntaxListener listener;
  nlohmann::json::sax_parse(text, &listener);
  return listener.fault_position;
}

bool is_json_lines(std::string_view text) {
  for (size_t begin = 0; begin < text.size();) {
    const size_t end = std::min(text.find('\n', begin), text.size());
    const std::string_view line = text.substr(begin, end - begin);
    if (!line.empty() && line != "\r" && (!line.starts_with('{') || fault_position(line))) {
      return false;
    }
    begin = end + 1;
  }
  return text.starts_with('{');
}

}  // namespace

std::optional<std::string> find_json_fault(std::string text) {
  if (text.empty()) return "it is empty";
  // The parser would take a zero byte for the end of the text.
  if (const size_t zero = text.find('\0'); zero != std::string::npos) {
    return fmt::format("it is no JSON in UTF-8: byte {} is zero", zero);
  }
  respell_as_strict_json(text);
  const std::optional<size_t> position = fault_position(text);
  if (!position || is_json_lines(text)) return std::nullopt;
  if (*position > text.size()) return "it is cut short in the middle of its JSON";
  const auto line =
      1 + std::count(text.begin(), text.begin() + std::max<std::ptrdiff_t>(*position, 1) - 1, '\n');
  return fmt::format("it is no JSON that Python would load: line {} is wrong", line);
}

std::map<std::string, int64_t> find_integer_members(std::string text) {
  respell_as_strict_json(text);
  const auto is_at_the_top = [](int depth, auto /*event*/, auto& /*value*/) { return depth <= 1; };
  const auto root = nlohmann::json::parse(text, is_at_the_top, /*allow_exceptions=*/false);
  std::map<std::string, int64_t> integers;
  if (!root.is_object()) return integers;
  for (const auto& [name, value] : root.items()) {
    if (value.is_number_integer()) integers.emplace(name, value.get<int64_t>());
  }
  return integers;
}

}  // namespace shardkit
