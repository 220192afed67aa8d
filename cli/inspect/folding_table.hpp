#pragma once

#include <algorithm>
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

  /// The number by which add() knows these cells.
  uint32_t number_of(std::vector<std::string> cells) {
    const auto [known, is_new] = numbers_.try_emplace(std::move(cells), distinct_cells_.size());
    if (is_new) distinct_cells_.push_back(&known->first);
    return known->second;
  }

  void add(std::string_view key, uint32_t cells) {
    keys_.add(key, {reinterpret_cast<const char*>(&cells), sizeof cells});
    if (runs_.empty() || runs_.back().cells != cells) runs_.push_back({key_count_, cells});
    ++key_count_;
  }
  void add(std::string_view key, std::vector<std::string> cells) {
    add(key, number_of(std::move(cells)));
  }

  /// Call it once, after the last add().
  void print(Console& console) {
    Table table(columns_);
    for (const FoldedKeys& folded : std::move(keys_).fold(/*lists_all=*/false)) {
      const auto next = std::ranges::upper_bound(runs_, folded.members[0], {}, &Run::first_key);
      std::vector<std::string> row = *distinct_cells_[std::prev(next)->cells];
      row.insert(row.begin(), folded.pattern);
      table.add(std::move(row));
    }
    if (key_count_ > 0) console.line();
    table.print(console);
  }

 private:
  /// Keys that were added one after another with the same cells.
  struct Run {
    uint32_t first_key = 0;
    uint32_t cells = 0;
  };

  std::vector<Column> columns_;
  KeyFolder keys_;
  /// Many keys have equal cells, so each distinct row of cells is kept once.
  std::vector<const std::vector<std::string>*> distinct_cells_;
  std::map<std::vector<std::string>, uint32_t> numbers_;
  std::vector<Run> runs_;
  uint32_t key_count_ = 0;
};

}  // namespace shardkit::cli
