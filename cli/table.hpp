#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cli/console.hpp"

namespace shardkit::cli {

enum class Align : std::uint8_t {
  left,
  right,
  prose,  ///< To the left, and wrapped if the terminal is too narrow. Only for the last column.
};

struct Column {
  std::string heading;
  Align align = Align::left;
};

class Table {
 public:
  explicit Table(std::vector<Column> columns) : columns_(std::move(columns)) {}

  /// Adds a row, which must have a cell for each column.
  void add(std::vector<std::string> cells) { rows_.push_back(std::move(cells)); }

  /// Prints nothing if there are no rows. Where the terminal is too narrow, a long first cell gets
  /// a line to itself; nothing is ever cut.
  void print(Console& console) const;

 private:
  struct Widths {
    std::vector<size_t> of_columns;
    bool wraps_last = false;
  };

  [[nodiscard]] Widths fit_widths() const;
  [[nodiscard]] std::string lay_out(const std::vector<std::string>& cells,
                                    const Widths& widths) const;

  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace shardkit::cli
