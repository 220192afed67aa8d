/// Opening what torch.save wrote. An Archive gives every form of it as one pickle, and storages
/// that can be read at any offset: a pre-zip file's pickle is respelled as a zip's, and a deflated
/// member is a Readable that inflates from the nearest cached position.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "formats/pickle/decode.hpp"
#include "formats/torch_save/tensor_pickle.hpp"
#include "formats/torch_save/zip_reader.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/runtime.hpp"

namespace shardkit::torch_save {

/// What one call of torch.save wrote, with its pickle decoded. Damage throws Fault.
class Archive {
 public:
  /// Opens a record, which is an uncompressed zip. `record` must outlive the calls of storage() and
  /// members(), whose ranges lie in it.
  explicit Archive(const Readable& record);

  /// Opens a whole file, which may also have deflated members or be in the pre-zip format. The
  /// ranges that storage() and members() give lie in content().
  explicit Archive(const std::shared_ptr<const Readable>& file);

  /// The file itself, or if it has deflated members, the plain data of all its members.
  [[nodiscard]] const std::shared_ptr<const Readable>& content() const { return content_; }
  /// How many bytes at the file's end follow what was saved.
  [[nodiscard]] int64_t trailing_bytes() const { return trailing_bytes_; }

  /// The data offsets of a file in a slow store that were deduced from its directory. Their local
  /// headers are still unread, and check_data_offsets() reads them.
  [[nodiscard]] const zip::DataOffsets& deduced_offsets() const { return deduced_offsets_; }

  [[nodiscard]] pickle::Value root() const { return decoded_.root; }
  [[nodiscard]] const std::vector<pickle::Value>& globals() const { return decoded_.globals; }
  [[nodiscard]] pickle::Document& document() { return document_; }
  /// The budget that bounds all work on the pickle's values.
  [[nodiscard]] WorkBudget& budget() { return budget_; }

  [[nodiscard]] Checksummed storage(const StorageRef& storage);

  /// The storages whose keys `is_wanted` accepts, whether or not the pickle names them.
  [[nodiscard]] std::vector<Checksummed> storages_where(
      const std::function<bool(std::string_view key)>& is_wanted);

  /// Every member, after a check that each storage which the pickle names is there.
  [[nodiscard]] std::vector<Checksummed> members();

 private:
  void open_pre_zip();
  /// Requires that the zip's directory has been read.
  void decode_pickle();
  /// Sets `content_` to the plain data of the members, end to end.
  void unpack_members();
  std::vector<Checksummed> members_where(
      const std::function<bool(std::string_view name)>& is_chosen);

  std::shared_ptr<const Readable> content_;
  std::shared_ptr<const Readable> index_view_;
  zip::DataOffsets deduced_offsets_;
  /// Where each member's plain data lies in `content_`. It is filled unless the archive is an
  /// uncompressed zip, whose members are located only when they are needed.
  std::optional<std::map<std::string, Checksummed>> located_;
  int64_t trailing_bytes_ = 0;
  zip::Reader zip_;
  pickle::Document document_;
  pickle::Decoded decoded_;
  WorkBudget budget_;
};

/// Checks the directory as PyTorch does, and the small members beside the pickle and the storages.
/// Throws Error for a zip that is big-endian or of a newer version.
void check_bookkeeping(zip::Reader& zip);

/// Checks the directory and every CRC of a whole file without decoding its pickle, for a file that
/// Archive or its user has refused as not supported. Does nothing unless the file is PyTorch's zip.
void check_container(const std::shared_ptr<const Readable>& file, const Runtime& runtime);

/// Throws Error unless `byteorder`, the member of that name, says little-endian.
void require_little_endian(std::string_view byteorder);

/// Finds a storage's bytes in the zip of a record. Throws Error if the storage is deflated.
[[nodiscard]] Checksummed locate_storage(zip::Reader& zip, const StorageRef& storage);

/// Throws Error if a record is in the pre-zip format, which only a whole file may be.
void refuse_pre_zip(const Readable& bytes);

}  // namespace shardkit::torch_save
