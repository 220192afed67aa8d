/// Reading torch.save files into a state dict.
#pragma once

#include <functional>
#include <span>
#include <unordered_map>
#include <vector>

#include "formats/common/index_file.hpp"
#include "formats/torch_save/archive.hpp"
#include "formats/torch_save/nesting.hpp"

namespace shardkit::torch_save {

constexpr std::string_view kFormatName = "torch";

/// Brings the values of one torch.save file into a state dict, as records and chunks.
class Importer {
 public:
  /// Opens the file, which must exist, and adds it to the builder. Throws Fault.
  Importer(StateDictBuilder& builder, const DataFile& file, int rank);
  /// The same, for a file that has been opened as `archive`.
  Importer(StateDictBuilder& builder, const DataFile& file, int rank,
           std::shared_ptr<Archive> archive);
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;

  [[nodiscard]] Archive& archive() { return *archive_; }
  [[nodiscard]] const DataFile& file() const { return file_; }

  /// A chunk that views the tensor's storage. A storage becomes a record when it is first used.
  [[nodiscard]] Chunk tensor_chunk(const PlainTensor& tensor);

  /// A chunk whose record is made up to hold just `value`: a zip of the value's pickle and of the
  /// storages that it uses.
  [[nodiscard]] Chunk object_chunk(pickle::Value value);

  /// Adds a value that this file holds whole: a tensor or an object.
  void add_whole(const NestingPath& path, pickle::Value value);

  /// States that the file holds `value` though no entry shows it. See KeylessValue.
  void add_keyless(std::string key, KeylessKind kind, pickle::Value value);
  /// States that all of an entry only describes the layout.
  void mark_as_layout(std::string key);

  /// The file's leaves, under `prefix`. Also adds rank 0's empty containers to the state dict, and
  /// reports tensors that were on the meta device.
  [[nodiscard]] std::vector<Leaf> leaves(const NestingPath& prefix);

  /// Calls `add` for each leaf. A Fault in it becomes a finding about the leaf's key.
  void for_each_leaf(std::span<const Leaf> leaves, const std::function<void(const Leaf&)>& add);

  /// Warns if the file has storages that no chunk uses. Requires that all its leaves were added
  /// whole.
  void warn_of_keyless_tensors();

  /// Checks the CRCs of the storages that no chunk uses, which no pass over the entries would
  /// reach. If they are large, marks the file as partly read instead.
  void check_unused_storages();

 private:
  [[nodiscard]] uint32_t number_of(const View& view);
  [[nodiscard]] std::vector<Checksummed> unused_storages();
  [[nodiscard]] std::string describe_storage(const StorageRef& storage);
  /// Adds the file to Origin::nested_files, once, if it is rank 0's and leaves() has flattened it.
  void note_nested_file();

  StateDictBuilder& builder_;
  DataFile file_;
  uint32_t storages_file_;  ///< The builder's number for the archive's content.
  int rank_;
  std::shared_ptr<Archive> archive_;
  /// The storages that chunks use, by their keys, each with its record or else kNone. A damaged
  /// storage counts too, since its entry reports the damage.
  std::unordered_map<std::string_view, uint32_t> used_storages_;
  /// The builder's numbers for this file's views, of which most tensors have the same few.
  std::vector<uint32_t> views_;
  PositionIndex by_view_;
  std::shared_ptr<Splice> objects_;
  uint32_t objects_file_ = kNone;
  std::function<std::string(pickle::Value)> fingerprint_of_;
  std::optional<NestedFile> nested_file_;
  bool has_broken_leaf_ = false;
};

/// Opens a torch.save file that belongs to `rank`, and runs `read` on it. Trouble becomes a finding
/// and a false result, as in read_index_file().
bool import_file(StateDictBuilder& builder, const IndexFile& file, int rank,
                 const std::function<void(Importer&)>& read);

/// A file, and the rank that it belongs to.
struct RankFile {
  IndexFile file;
  int rank = 0;
};

/// Does what import_file() does for each file in turn, while other threads open and decode the next
/// ones. `read` gets the file's position too. Returns whether each file could be read.
std::vector<bool> import_files(StateDictBuilder& builder, std::span<const RankFile> files,
                               int threads, const std::function<void(size_t, Importer&)>& read);

/// Reads plain torch.save files that together hold one state dict. Returns the files that could be
/// read.
std::vector<const IndexFile*> read_files(StateDictBuilder& builder,
                                         std::span<const IndexFile> files);

/// Whether `value` is a DTensor or ShardedTensor, or has one anywhere inside it.
[[nodiscard]] bool holds_sharded_tensor(Archive& archive, pickle::Value value);

}  // namespace shardkit::torch_save
