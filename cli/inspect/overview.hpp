#pragma once

#include <map>

#include "cli/inspect/folding_table.hpp"
#include "shardkit/inspect.hpp"

namespace shardkit::cli {

/// What `inspect` prints first. It takes the entries one by one, and keeps little of each.
class Overview {
 public:
  explicit Overview(CheckpointInfo info) : info_(std::move(info)) {}

  /// Counts an entry, for print_head().
  void count(const EntryDetails& entry);
  /// Counts an entry, and keeps it for print_keys().
  void add(const EntryDetails& entry);

  void print_head(Console& console, const Inspection& inspection) const;
  void print_keys(Console& console);

 private:
  struct Totals {
    int64_t tensors = 0;
    int64_t chunks = 0;
    int64_t bytes = 0;

    void add(const EntryDetails& entry);
  };
  using Groups = std::map<std::pair<std::string, DType>, Totals>;

  /// An object, or a scalar whose value is known.
  struct Value {
    std::string key;
    std::string text;
    bool is_known = false;
  };

  [[nodiscard]] Totals& group_of(const EntryDetails& tensor);
  [[nodiscard]] uint32_t cells_of(const EntryDetails& tensor);
  void print_groups(Console& console) const;
  void print_values(Console& console) const;

  CheckpointInfo info_;
  Totals all_;
  int64_t objects_ = 0;
  Groups by_top_level_;
  std::map<DType, Totals> by_dtype_;
  FoldingTable tensors_{{{"tensor"}, {"dtype"}, {"shape"}, {"sharding"}}};
  /// The cells in `tensors_` for each dtype, shape, sharding and subclass.
  std::map<std::tuple<DType, Shape, std::string, std::optional<std::string>>, uint32_t, std::less<>>
      cells_;
  std::vector<Value> values_;
};

}  // namespace shardkit::cli
