#include "cli/table.hpp"

#include <algorithm>
#include <numeric>

#include "cli/wrap.hpp"

namespace shardkit::cli {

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
  // A long last column of prose is wrapped, so that the keys keep their lines.
  constexpr size_t kProseWidth = 44;
  const size_t before_last =
      std::accumulate(widths.begin(), widths.end() - 1, kGap * (widths.size() - 1));
  const bool wraps = ends_in_prose_ && before_last + widths.back() > Console::width();
  if (wraps) widths.back() = std::min(widths.back(), kProseWidth);
  const size_t others =
      std::accumulate(widths.begin() + 1, widths.end(), kGap * (widths.size() - 1));
  widths[0] = std::min(widths[0], std::max(Console::width(), others + kGap) - others);

  for (const std::vector<std::string>& row : rows_) {
    std::string text;
    for (size_t i = 0; i < row.size(); ++i) {
      const bool is_number = headings[i].ends_with(' ');
      const std::string cell =
          &row == &headings && is_number ? row[i].substr(0, row[i].size() - 1) : row[i];
      if (wraps && i + 1 == row.size()) {
        text += wrap(cell, Console::width(), widths[0] + others - widths[i]);
        break;
      }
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
