#pragma once

#include <string>
#include <vector>

#include "cli/console.hpp"

namespace shardkit::cli {

class Table {
 public:
  /// A heading that ends in a space is that of a column of numbers, which align to the right.
  explicit Table(std::vector<std::string> headings, bool ends_in_prose = false)
      : rows_{std::move(headings)}, ends_in_prose_(ends_in_prose) {}

  void add(std::vector<std::string> cells) { rows_.push_back(std::move(cells)); }

  /// Prints nothing if there are no rows. Where the terminal is too narrow, a long first cell gets
  /// a line to itself; nothing is ever cut.
  void print(Console& console) const;

 private:
  std::vector<std::vector<std::string>> rows_;
  bool ends_in_prose_;
};

}  // namespace shardkit::cli
