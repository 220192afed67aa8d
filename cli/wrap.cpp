#include "cli/wrap.hpp"

#include <algorithm>
#include <vector>

#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

/// Splits at spaces, except after a comma between square brackets, as in "[4, 8]".
std::vector<std::string> words_of(std::string_view line) {
  std::vector<std::string> words(1);
  bool in_brackets = false;
  for (const char letter : line) {
    if (letter == '[') in_brackets = true;
    if (letter == ']') in_brackets = false;
    if (letter == ' ' && !(in_brackets && words.back().ends_with(','))) {
      words.emplace_back();
    } else {
      words.back() += letter;
    }
  }
  return words;
}

}  // namespace

size_t display_width(std::string_view text) {
  const auto is_ascii = [](char letter) { return (letter & 0x80) == 0; };
  if (std::all_of(text.begin(), text.end(), is_ascii)) return text.size();
  // fmt knows which characters are wide, but shows it only by how much it pads. No text has more
  // columns than bytes, so pad it to that many columns and see how many spaces were needed.
  const size_t padded_width = text.size();
  const size_t padding = fmt::formatted_size("{:{}}", text, padded_width) - text.size();
  return padded_width - padding;
}

std::string wrap(std::string_view text, size_t width, size_t indent) {
  std::string out;
  for (const std::string& paragraph : split(text, '\n')) {
    if (!out.empty()) out += "\n";
    size_t column = indent;
    for (const std::string& word : words_of(paragraph)) {
      if (column > indent && column + 1 + display_width(word) > width) {
        out += "\n" + std::string(indent, ' ');
        column = indent;
      }
      if (column > indent) {
        out += ' ';
        ++column;
      }
      out += word;
      column += display_width(word);
    }
  }
  return out;
}

}  // namespace shardkit::cli
