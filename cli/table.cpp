#include "cli/table.hpp"

#include <algorithm>
#include <numeric>

#include "cli/wrap.hpp"

namespace shardkit::cli {
namespace {

constexpr size_t kColumnGap = 2;

/// The width of these columns together, with a gap after each.
size_t width_with_gaps(std::span<const size_t> widths) {
  return std::accumulate(widths.begin(), widths.end(), kColumnGap * widths.size());
}

}  // namespace

Table::Widths Table::fit_widths() const {
  constexpr size_t kProseWidth = 44;
  std::vector<size_t> widths;
  for (const Column& column : columns_) widths.push_back(display_width(column.heading));
  for (const std::vector<std::string>& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], display_width(row[i]));
  }

  // A long last column of prose is wrapped, so that the keys keep their lines.
  const size_t screen = Console::width();
  const bool wraps_last =
      columns_.back().align == Align::prose && width_with_gaps(widths) - kColumnGap > screen;
  if (wraps_last) widths.back() = std::min(widths.back(), kProseWidth);

  // The first column gives way to the others.
  const size_t others = width_with_gaps(std::span(widths).subspan(1));
  widths[0] = std::min(widths[0], std::max(screen, others + kColumnGap) - others);
  return {std::move(widths), wraps_last};
}

std::string Table::lay_out(const std::vector<std::string>& cells, const Widths& widths) const {
  std::string text;
  for (size_t i = 0; i < cells.size(); ++i) {
    if (widths.wraps_last && i + 1 == cells.size()) {
      text +=
          wrap(cells[i], Console::width(), width_with_gaps(std::span(widths.of_columns).first(i)));
      break;
    }
    const size_t room = widths.of_columns[i];
    const size_t needed = display_width(cells[i]);
    const std::string padding =
        needed > room ? "\n" + std::string(room, ' ') : std::string(room - needed, ' ');
    text += columns_[i].align == Align::right ? padding + cells[i] : cells[i] + padding;
    text.append(kColumnGap, ' ');
  }
  text.erase(text.find_last_not_of(" \n") + 1);
  return text;
}

void Table::print(Console& console) const {
  if (rows_.empty()) return;
  const Widths widths = fit_widths();
  std::vector<std::string> headings;
  for (const Column& column : columns_) headings.push_back(column.heading);
  console.line(console.paint(Style::dim, lay_out(headings, widths)));
  for (const std::vector<std::string>& row : rows_) console.line(lay_out(row, widths));
}

}  // namespace shardkit::cli
