/// torch_checkpointing's metadata.pkl: for each item, its files and how its tensors are sharded.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/pickle/decode.hpp"
#include "formats/rank_files/file_set.hpp"
#include "lib/io/store.hpp"

namespace shardkit::rank_files {

constexpr const char* kItemIndexFile = "metadata.pkl";

/// Whether the file at `path` starts as such an index does. Other programs use the name too.
[[nodiscard]] bool is_item_index(const Store& store, const std::string& path);

/// The index as a pickle, so that a rewrite can keep what it does not know. All may throw Fault.
class ItemIndex {
 public:
  /// Throws Error for a version that is not understood.
  explicit ItemIndex(const Readable& file);

  [[nodiscard]] pickle::Value root() const { return decoded_.root; }
  [[nodiscard]] std::span<const pickle::Value> globals() const { return decoded_.globals; }
  [[nodiscard]] pickle::Document& document() { return document_; }
  [[nodiscard]] WorkBudget& budget() { return budget_; }

  [[nodiscard]] int world_size() const;
  /// The dict of the items, by name.
  [[nodiscard]] pickle::Value items() const;
  /// One for each item.
  [[nodiscard]] std::vector<Family> families();

 private:
  pickle::Document document_;
  pickle::Decoded decoded_;
  WorkBudget budget_;
};

/// The keys and values of a dict. Throws Fault if it is none.
[[nodiscard]] std::vector<std::pair<pickle::Value, pickle::Value>> pairs_of(pickle::Value dict);

/// From the JSON by which the index names a tensor in an item. Throws Fault.
[[nodiscard]] NestingPath parse_item_path(const std::string& item, std::string_view json);
/// The reverse, for a path that starts with its item.
[[nodiscard]] std::string spell_item_path(const NestingPath& path);

}  // namespace shardkit::rank_files
