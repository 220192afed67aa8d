/// Which bytes go where. A format's writer fixes every offset before any byte moves. Threads and
/// MPI ranks then fill separate ranges, so their number changes nothing in the output.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "lib/io/output_files.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

struct Tile;

/// A range of an output file that gets data from the source.
struct Slot {
  uint32_t file = 0;
  ByteRange data;
  /// The frame around the data: bytes that depend on its CRC.
  uint32_t head_bytes = 0;
  uint32_t tail_bytes = 0;

  [[nodiscard]] ByteRange framed() const {
    return {data.offset - head_bytes, head_bytes + data.length + tail_bytes};
  }
};

/// Plain bytes of a source record that are copied as they are.
struct Excerpt {
  uint32_t chunk = 0;
  int64_t offset = 0;
};

/// What the output takes from one entry: a slot for each of its boxes, or for each excerpt.
struct CopyItem {
  const Entry* entry = nullptr;
  DType dtype = DType::uint8;
  BoxList boxes;
  std::vector<Excerpt> excerpts;
  size_t first_slot = 0;
  /// An item of the same shape, whose tiles a copy may read along with this one's, and not by
  /// themselves. CopyPlan::watch then sees both, and no byte is read twice for that.
  const CopyItem* companion = nullptr;

  [[nodiscard]] size_t slot_count() const { return boxes.size() + excerpts.size(); }
};

/// Where some bytes lie in the source, and the CRC that it records for them.
struct Provenance {
  std::string file;
  Checksummed stored;
  uint32_t record = kNone;  ///< The record that is just these bytes, if there is one.
};

/// Bytes from outside the entries: a side file, or text that the writer made.
struct Attachment {
  uint32_t file = 0;
  int64_t offset = 0;
  std::shared_ptr<const Readable> content;
  /// If this is set, the copy checks the bytes against its CRC.
  std::shared_ptr<const Provenance> provenance;
};

struct Frame {
  std::string head;
  std::string tail;
};

struct CopyResult {
  /// The CRC of each slot. It is set only for the slots of boxes, and only if the plan has frames.
  std::vector<uint32_t> crcs;
  /// Where each slot lies with its frame, which compression changes.
  std::vector<ByteRange> stored;
};

struct CopyPlan {
  std::vector<OutputFile> files;
  std::vector<CopyItem> items;
  std::vector<Slot> slots;
  std::vector<Attachment> attachments;
  /// By the path of a side file: why the writer leaves it out or, if it is an attachment, changes
  /// it.
  std::map<std::string, std::string> side_file_reasons;
  /// Frames the `index`th box of an item. Unset if the format has no CRCs. Called from any thread.
  std::function<Frame(const CopyItem& item, size_t index, uint32_t crc)> frame;
  /// Writes the planned bytes that depend on the result and are in no frame. Any member of a team
  /// may call it, once.
  std::function<void(const CopyResult&, Writable&)> finish;
  /// The file whose size is not known before the result is, and what makes its bytes. It
  /// gives them to `append` in pieces, since an index can be larger than all else in memory.
  std::optional<uint32_t> index_file;
  using Append = std::function<void(std::string_view)>;
  std::function<void(const CopyPlan&, const CopyResult&, const Append& append)> make_index;
  /// If it is set, any thread calls it when the cast of an item makes a value infinite. It may
  /// throw, to end the copy.
  std::function<void(const CopyItem&)> on_overflow;
  /// If it is set, each tile of the source is shown to it, on the thread of that worker. `beside`
  /// has the same box of the item's companion, or is empty.
  std::function<void(int worker, const Entry&, const Tile&, std::string_view beside)> watch;
  /// If it is set, the bytes of the attachments that have no provenance are shown to it, on any
  /// thread. `offset` counts from the start of the attachment's content.
  std::function<void(const Attachment&, int64_t offset, std::string_view bytes)> watch_attachments;
  /// Compresses each framed slot by itself. A file's slots must then lie end to end, in order.
  std::optional<int> zstd_level;

  uint32_t add_file(std::string name) {
    files.push_back({.name = std::move(name)});
    return static_cast<uint32_t>(files.size() - 1);
  }

  /// Starts an item; the slots that are added next are its own.
  CopyItem& add_item(const Entry& entry, DType dtype) {
    items.push_back({.entry = &entry,
                     .dtype = dtype,
                     .boxes = BoxList(entry.shape.size()),
                     .first_slot = slots.size()});
    return items.back();
  }

  /// Makes room for a slot at the end of `file`.
  Slot place_slot(uint32_t file, int64_t length, size_t head_bytes = 0, size_t tail_bytes = 0) {
    const Slot slot{.file = file,
                    .data = {files[file].size + static_cast<int64_t>(head_bytes), length},
                    .head_bytes = static_cast<uint32_t>(head_bytes),
                    .tail_bytes = static_cast<uint32_t>(tail_bytes)};
    files[file].size += slot.framed().length;
    return slot;
  }

  /// As place_slot(), and adds the slot to the latest item.
  void append_slot(uint32_t file, int64_t length, size_t head_bytes = 0, size_t tail_bytes = 0) {
    slots.push_back(place_slot(file, length, head_bytes, tail_bytes));
  }

  /// Adds bytes at the end of `file`.
  void append(uint32_t file, std::shared_ptr<const Readable> content,
              std::shared_ptr<const Provenance> provenance = nullptr) {
    attachments.push_back({file, files[file].size, std::move(content), std::move(provenance)});
    files[file].size += attachments.back().content->size();
  }

  void append(uint32_t file, std::string bytes) {
    append(file, std::make_shared<MemoryBytes>(std::move(bytes)));
  }

  [[nodiscard]] const CopyItem& item_of(size_t slot) const;

  /// Adds each side file as a file of its own. Throws if a name is taken.
  void add_side_files(std::vector<DataFile> side_files);
};

/// Where each slot lies with its frame, unless it is compressed.
[[nodiscard]] std::vector<ByteRange> planned_ranges(const CopyPlan& plan);

}  // namespace shardkit
