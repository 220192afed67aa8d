#pragma once

#include <deque>
#include <functional>

#include "formats/torch_save/archive.hpp"
#include "lib/copy/copy_plan.hpp"

namespace shardkit::torch_save {

/// Plans whole torch.save files. For each: make the values, build the pickle around them, and call
/// end_file(). Then finish() gives the plan its items.
class ArchiveSet {
 public:
  explicit ArchiveSet(CopyPlan& plan) : plan_(plan) {}

  /// A tensor that the engine will fill with `box` of `entry`. `like` gives its dtype, scale,
  /// device and requires_grad.
  [[nodiscard]] pickle::Value tensor(pickle::Document& document, const Entry& entry, BoxView box,
                                     PlainTensor like);

  /// A small tensor with the given elements.
  [[nodiscard]] pickle::Value literal_tensor(pickle::Document& document, PlainTensor like,
                                             std::string elements);

  /// Takes over the storages that the archive's pickle names. `archive` is the record of `chunk`.
  void adopt_record(Archive& archive, ChunkRef chunk);

  /// The same for an archive that is a whole file.
  void adopt_file(Archive& archive);

  void end_file(std::string name, pickle::Value root);

  void finish();

 private:
  /// The data of one zip member: a box of an entry, an excerpt of its record, or `content`.
  struct Storage {
    int64_t size = 0;
    uint32_t crc = 0;
    const Entry* entry = nullptr;
    std::optional<Box> box;
    DType dtype = DType::uint8;
    Excerpt excerpt;
    std::shared_ptr<const Readable> content;
    // Known once its file is laid out.
    Slot slot;
    size_t member = 0;
  };
  struct Layouts;

  std::string next_key() const { return std::to_string(storages_.size() - first_of_file_); }
  pickle::Value add(pickle::Document& document, PlainTensor tensor, Storage storage);
  void adopt(Archive& archive, const std::function<Storage(const Checksummed&)>& describe);
  void add_items(const std::vector<const Storage*>& storages);

  CopyPlan& plan_;
  std::deque<Storage> storages_;
  size_t first_of_file_ = 0;
  std::shared_ptr<Layouts> layouts_;
};

}  // namespace shardkit::torch_save
