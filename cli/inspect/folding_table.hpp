#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/table.hpp"
#include "lib/base/keys.hpp"

namespace shardkit::cli {

/// A table whose first column holds keys. Rows share a line if their keys are of one series and
/// their other cells are equal.
class FoldingTable {
 public:
  explicit FoldingTable(std::vector<Column> columns) : columns_(std::move(columns)) {}

  void reserve(size_t rows) { keys_.reserve(rows); }

  void add(std::string key, std::vector<std::string> cells) {
    const auto [known, is_new] =
        position_of_cells_.try_emplace(std::move(cells), distinct_cells_.size());
    if (is_new) distinct_cells_.push_back(&known->first);
    keys_.push_back({std::move(key), std::to_string(known->second)});
  }

  void print(Console& console) const {
    Table table(columns_);
    for (const FoldedKeys& folded : fold_keys(keys_)) {
      std::vector<std::string> row = *distinct_cells_[std::stoul(keys_[folded.members[0]].label)];
      row.insert(row.begin(), folded.pattern);
      table.add(std::move(row));
    }
    if (!keys_.empty()) console.line();
    table.print(console);
  }

 private:
  std::vector<Column> columns_;
  /// Many keys have equal cells, so each distinct row of cells is kept once. A key's label is the
  /// position of its row in `distinct_cells_`.
  std::vector<LabelledKey> keys_;
  std::map<std::vector<std::string>, size_t> position_of_cells_;
  std::vector<const std::vector<std::string>*> distinct_cells_;
};

}  // namespace shardkit::cli
