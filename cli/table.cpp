#include "cli/table.hpp"

#include <algorithm>
#include <numeric>

#include "lib/text/format.hpp"

namespace shardkit::cli {
namespace {

/// The columns that `text` takes on a terminal.
size_t display_width(std::string_view text) {
  if (std::all_of(text.begin(), text.end(), [](char letter) { return (letter & 0x80) == 0; })) {
    return text.size();
  }
  // fmt knows which characters are wide, and shows it by how much it pads.
  return 2 * text.size() - fmt::formatted_size("{:{}}", text, text.size());
}

}  // namespace

std::string wrap(std::string_view text, size_t width, size_t indent) {
  std::string out;
  for (const std::string& paragraph : split(text, '\n')) {
    if (!out.empty()) out += "\n";
    size_t column = indent;
    for (const std::string& word : split(paragraph, ' ')) {
      if (column > indent && column + 1 + word.size() > width) {
        out += "\n" + std::string(indent, ' ');
        column = indent;
      }
      out += (column > indent ? " " : "") + word;
      column += (column > indent ? 1 : 0) + word.size();
    }
  }
  return out;
}

void Table::print(Console& console) const {
  constexpr size_t kGap = 2;
  if (rows_.size() == 1) return;
  const std::vector<std::string>& headings = rows_[0];
  std::vector<size_t> widths(headings.size());
  for (const std::vector<std::string>& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(
          widths[i], display_width(row[i]) - (&row == &headings && row[i].ends_with(' ') ? 1 : 0));
    }
  }
  const size_t others =
      std::accumulate(widths.begin() + 1, widths.end(), kGap * (widths.size() - 1));
  widths[0] = std::min(widths[0], std::max(Console::width(), others + kGap) - others);

  for (const std::vector<std::string>& row : rows_) {
    std::string text;
    for (size_t i = 0; i < row.size(); ++i) {
      const bool is_number = headings[i].ends_with(' ');
      const std::string cell =
          &row == &headings && is_number ? row[i].substr(0, row[i].size() - 1) : row[i];
      const size_t width = display_width(cell);
      const std::string padding = width > widths[i] ? "\n" + std::string(widths[i], ' ')
                                                    : std::string(widths[i] - width, ' ');
      text += (is_number ? padding + cell : cell + padding) + std::string(kGap, ' ');
    }
    text.erase(text.find_last_not_of(" \n") + 1);
    console.line(&row == &headings ? console.paint(Style::dim, text) : text);
  }
}

}  // namespace shardkit::cli
