#pragma once

#include <functional>
#include <map>

#include "formats/torch_save/archive.hpp"
#include "formats/torch_save/flatten.hpp"
#include "lib/model/assembler.hpp"

namespace shardkit::torch_save {

/// Brings the values of one torch.save file into a checkpoint, as records and chunks.
class Importer {
 public:
  /// `file` is one of the checkpoint's, and is there. Throws Fault.
  Importer(Checkpoint& checkpoint, uint32_t file, int rank);

  [[nodiscard]] Archive& archive() { return archive_; }
  [[nodiscard]] const std::string& file_name() const { return name_; }

  /// A view of the tensor's storage, which becomes a record when it is first used.
  [[nodiscard]] Chunk tensor_chunk(const PlainTensor& tensor);

  /// A record made up to hold just `value`: a zip of its pickle and the storages that it uses.
  [[nodiscard]] Chunk object_chunk(pickle::Value value);

  /// Adds a value that this file holds whole: a tensor or an object.
  void add_whole(EntryAssembler& entries, const NestingPath& path, pickle::Value value);

  /// Calls `add` for each leaf under `prefix`. A Fault in it becomes a finding about the leaf's
  /// key.
  void for_each_leaf(const NestingPath& prefix, const std::function<void(const Leaf&)>& add);

 private:
  Checkpoint& checkpoint_;
  uint32_t file_;
  int rank_;
  std::string name_;
  std::shared_ptr<const Readable> content_;
  Archive archive_;
  std::map<std::string_view, uint32_t> storage_records_;
  std::shared_ptr<Splice> objects_;
  uint32_t objects_file_ = kNone;
};

/// Runs `read` on the file called `name` in the checkpoint's folder. A missing file or a Fault
/// becomes a finding instead, and marks the checkpoint incomplete; the result is then false.
bool import_file(Checkpoint& checkpoint, const std::string& name, int rank,
                 const std::function<void(Importer&)>& read);

/// Reads plain torch.save files that together hold one state dict.
void read_torch_files(Checkpoint& checkpoint, const std::vector<std::string>& names);

}  // namespace shardkit::torch_save
