/// torch_checkpointing's metadata.pkl, which lists each item's files and how its tensors are
/// sharded. An item is one named value of the checkpoint, such as "model".
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/pickle/decode.hpp"
#include "formats/rank_files/file_set.hpp"
#include "lib/io/store.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::rank_files {

constexpr const char* kItemIndexFile = "metadata.pkl";

/// How many of its first bytes starts_like_item_index() needs of a file.
constexpr int64_t kItemIndexHeadBytes = 4 * kKiB;

/// Other programs call a file metadata.pkl too, so the name does not show that it is such an index.
[[nodiscard]] bool starts_like_item_index(std::string_view head);

/// The index as a pickle, so that a rewrite can keep what it does not know. Each method may throw
/// Fault.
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
  /// Returns one series for each item.
  [[nodiscard]] std::vector<FileSeries> list_series();

 private:
  pickle::Document document_;
  pickle::Decoded decoded_;
  WorkBudget budget_;
};

/// The keys and values of a dict. Throws Fault if `dict` is no dict.
[[nodiscard]] std::vector<std::pair<pickle::Value, pickle::Value>> pairs_of(pickle::Value dict);

/// Parses the JSON by which the index names a tensor in an item. Throws Fault.
[[nodiscard]] NestingPath parse_item_path(const std::string& item, std::string_view json);
/// Makes that JSON from a path that starts with its item.
[[nodiscard]] std::string spell_item_path(const NestingPath& path);

/// Reads an item that was saved as safetensors, where each file has only its rank's local shards.
/// Returns the meshes that its tensors lie on. Throws Fault if the index is at fault.
[[nodiscard]] std::vector<Mesh> read_bare_shards(StateDictBuilder& builder, ItemIndex& index,
                                                 const FileSeries& series);

}  // namespace shardkit::rank_files
