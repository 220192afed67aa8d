#pragma once

#include "formats/pickle/decode.hpp"
#include "formats/torch_save/tensor_pickle.hpp"
#include "formats/torch_save/zip_reader.hpp"
#include "lib/support/limits.hpp"

namespace shardkit::torch_save {

/// One torch.save zip with its pickle decoded. Damage throws Fault.
class Archive {
 public:
  /// `bytes` must outlive the calls of storage() and members().
  explicit Archive(const Readable& bytes);

  [[nodiscard]] pickle::Value root() const { return decoded_.root; }
  [[nodiscard]] const std::vector<pickle::Value>& globals() const { return decoded_.globals; }
  [[nodiscard]] pickle::Document& document() { return document_; }
  /// For all work on the pickle's values.
  [[nodiscard]] WorkBudget& budget() { return budget_; }

  [[nodiscard]] Checksummed storage(const StorageRef& storage);

  /// Every member of the zip, after a check that each storage which the pickle names is there.
  [[nodiscard]] std::vector<Checksummed> members();

 private:
  zip::Reader zip_;
  pickle::Document document_;
  pickle::Decoded decoded_;
  WorkBudget budget_;
};

/// Checks the small members beside the pickle and the storages. Throws Error if it is big-endian.
void check_bookkeeping(zip::Reader& zip);

/// Throws Error unless `byteorder`, the member of that name, says little-endian.
void require_little_endian(std::string_view byteorder);

[[nodiscard]] Checksummed locate_storage(zip::Reader& zip, const StorageRef& storage);

/// Whether a file's first bytes are of the format that torch.save wrote before PyTorch 1.6.
[[nodiscard]] bool is_pre_zip(std::string_view head);

/// Throws Error if `bytes` are in that format.
void refuse_pre_zip(const Readable& bytes);

}  // namespace shardkit::torch_save
