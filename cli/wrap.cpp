#include "cli/wrap.hpp"

#include <algorithm>
#include <vector>

#include "lib/text/format.hpp"

namespace shardkit::cli {
namespace {

std::vector<std::string> words_of(std::string_view line) {
  std::vector<std::string> words(1);
  bool in_brackets = false;
  for (const char letter : line) {
    in_brackets = letter == '[' || (in_brackets && letter != ']');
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
  if (std::all_of(text.begin(), text.end(), [](char letter) { return (letter & 0x80) == 0; })) {
    return text.size();
  }
  // fmt knows which characters are wide, and shows it by how much it pads.
  return 2 * text.size() - fmt::formatted_size("{:{}}", text, text.size());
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
      out += (column > indent ? " " : "") + word;
      column += (column > indent ? 1 : 0) + display_width(word);
    }
  }
  return out;
}

}  // namespace shardkit::cli
