/// Planning the writing of whole torch.save files.
#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "formats/torch_save/archive.hpp"
#include "lib/copy/copy_plan.hpp"
#include "lib/format/format.hpp"

namespace shardkit::torch_save {

/// Elements [begin, begin + length) of an entry in row-major order, or zeros if there is no entry.
struct Stretch {
  const Entry* entry = nullptr;
  int64_t begin = 0;
  int64_t length = 0;
};

/// Adds torch.save files to a CopyPlan. For each file, make the tensors, build the pickle around
/// them, and call end_file(). After the last file, finish() gives the plan its items.
class ArchiveSet {
 public:
  explicit ArchiveSet(CopyPlan& plan);

  /// A tensor that the engine will fill with `box` of `entry`. `like` gives its dtype, scale,
  /// device and requires_grad.
  [[nodiscard]] pickle::Value tensor(pickle::Document& document, const Entry& entry, BoxView box,
                                     PlainTensor like);

  /// A tensor of one dim that holds the stretches end to end. Their entries have `like`'s dtype.
  [[nodiscard]] pickle::Value flat_tensor(pickle::Document& document,
                                          std::vector<Stretch> stretches, PlainTensor like);

  /// A small tensor with the given elements.
  [[nodiscard]] pickle::Value literal_tensor(pickle::Document& document, PlainTensor like,
                                             std::string elements);

  /// Takes over the storages that the archive's pickle names. `archive` is the record of `chunk`.
  void adopt_record(Archive& archive, ChunkRef chunk);

  /// Takes over the storages that the archive's pickle names. `archive` is a whole file.
  void adopt_file(Archive& archive);

  /// As above, for the file `name` of `source`. The storages' CRCs are checked as they are copied.
  void adopt_file(Archive& archive, const StateDict& source, const std::string& name);

  /// Takes over the storages that `values` reaches in `archive`, which is the whole file `name`.
  /// With `blanks_unviewed`, they get zeros where no tensor in `values` views them.
  void adopt_values(Archive& archive, pickle::Value values, const std::string& name,
                    bool blanks_unviewed);

  /// How many storages the file has so far.
  [[nodiscard]] size_t storage_count() const { return storages_.size(); }

  /// Returns the file's number in the plan.
  uint32_t end_file(std::string name, pickle::Value root);

  /// Adds a file with the same bytes as an earlier one, which takes nothing from any entry.
  void repeat_file(std::string name, uint32_t earlier);

  void finish();

 private:
  /// The data of one zip member: a box of an entry, an excerpt of its record, `content`, or else
  /// `stretches`.
  struct Storage {
    int64_t size = 0;
    uint32_t crc = 0;
    const Entry* entry = nullptr;
    std::optional<Box> box;
    DType dtype = DType::uint8;
    Excerpt excerpt;
    std::shared_ptr<const Readable> content;
    std::shared_ptr<const Provenance> provenance;
    std::vector<Stretch> stretches;
  };
  /// What a slot is to its file: all of a zip member, or a stretch of a joined one. An excerpt is
  /// neither, since its CRC is known beforehand.
  struct Place {
    uint32_t member = kNone;
    uint32_t joined = kNone;  ///< The member's position among the joined members of all files.
  };
  /// What the files planned so far copy from one entry.
  struct EntryCopies {
    CopyItem item;
    std::vector<Slot> slots;
    std::vector<Place> places;  ///< One for each slot.
  };
  struct Layouts;

  std::string next_key() const { return std::to_string(storages_.size()); }
  pickle::Value add(pickle::Document& document, PlainTensor tensor, Storage storage);
  /// `describe` gets each storage with its old CRC and size, and says where its data comes from.
  using Describe = std::function<void(const StorageRef&, const Checksummed&, Storage&)>;
  void adopt(Archive& archive, pickle::Value root, const Describe& describe);
  uint32_t find_record(const StateDict& source, const std::string& name, int64_t offset);
  EntryCopies& copies_of(const Entry& entry, DType dtype);
  void place(uint32_t file, uint32_t member, const Storage& storage);
  void place_stretches(uint32_t file, const Storage& storage);
  /// Appends `literal_` to the file.
  void flush(uint32_t file);

  CopyPlan& plan_;
  std::vector<Storage> storages_;  ///< The storages of the file that is being planned.
  /// Headers that follow one another with no data between them, and so make one attachment.
  std::string literal_;
  std::unordered_map<const Entry*, EntryCopies> copies_;
  /// The source's bare records, by their file's name and their offset.
  std::map<std::pair<std::string_view, int64_t>, uint32_t> records_;
  std::shared_ptr<Layouts> layouts_;
};

/// Plans one torch.save file with the nesting and the objects restored, as dcp_to_torch_save does.
[[nodiscard]] CopyPlan plan_torch_file(const WriteJob& job);

}  // namespace shardkit::torch_save
