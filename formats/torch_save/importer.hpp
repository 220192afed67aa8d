#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "formats/common/index_file.hpp"
#include "formats/torch_save/archive.hpp"
#include "formats/torch_save/flatten.hpp"

namespace shardkit::torch_save {

constexpr std::string_view kFormatName = "torch";

/// Brings the values of one torch.save file into a checkpoint, as records and chunks.
class Importer {
 public:
  /// Adds the file, which is there, to the builder. Throws Fault.
  Importer(StateDictBuilder& builder, const DataFile& file, int rank);

  [[nodiscard]] Archive& archive() { return archive_; }
  [[nodiscard]] const DataFile& file() const { return file_; }

  /// A view of the tensor's storage, which becomes a record when it is first used.
  [[nodiscard]] Chunk tensor_chunk(const PlainTensor& tensor);

  /// A record made up to hold just `value`: a zip of its pickle and the storages that it uses.
  [[nodiscard]] Chunk object_chunk(pickle::Value value);

  /// Adds a value that this file holds whole: a tensor or an object.
  void add_whole(const NestingPath& path, pickle::Value value);

  /// The file's leaves, under `prefix`. Rank 0's empty containers are added to the checkpoint,
  /// and meta tensors are reported.
  [[nodiscard]] std::vector<Leaf> leaves(const NestingPath& prefix);

  /// Calls `add` for each leaf. A Fault in it becomes a finding about the leaf's key.
  void for_each_leaf(std::span<const Leaf> leaves, const std::function<void(const Leaf&)>& add);

  /// For a file whose leaves have all been added whole: reports the storages that none has taken.
  void warn_of_keyless_tensors();

  /// Checks the CRCs of the storages that no chunk has taken, which no pass over the entries would
  /// reach. If they are large, it marks the file as partly read instead.
  void account_for_the_rest();

 private:
  [[nodiscard]] std::vector<Checksummed> storages_left();

  StateDictBuilder& builder_;
  DataFile file_;
  uint32_t storages_file_;  ///< The builder's number for the archive's content.
  int rank_;
  Archive archive_;
  std::map<std::string_view, uint32_t> storage_records_;
  /// By their keys. A damaged one is among them too, since its entry reports that.
  std::set<std::string_view> taken_storages_;
  std::shared_ptr<Splice> objects_;
  uint32_t objects_file_ = kNone;
  bool has_broken_leaf_ = false;
};

/// As read_index_file(), for a torch.save file that belongs to `rank`.
bool import_file(StateDictBuilder& builder, const IndexFile& file, int rank,
                 const std::function<void(Importer&)>& read);

/// Reads plain torch.save files that together hold one state dict. Returns those that could be
/// read.
std::vector<const IndexFile*> read_files(StateDictBuilder& builder,
                                         std::span<const IndexFile> files);

}  // namespace shardkit::torch_save
