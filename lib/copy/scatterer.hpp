#pragma once

#include <optional>

#include "lib/base/bytes.hpp"
#include "lib/copy/portion.hpp"
#include "lib/copy/tally.hpp"
#include "lib/copy/write_queue.hpp"
#include "lib/geometry/box_index.hpp"
#include "lib/read/walk.hpp"

namespace shardkit {

/// One thread's work on tiles: casts them and cuts them into the slots that they cross.
class Scatterer {
 public:
  /// With a `portion` it writes only the data in that, and leaves the frames to its caller.
  Scatterer(const CopyPlan& plan, const Portion* portion, const Budget& budget, Tally& tally,
            Writable& files);

  void take(const CopyItem& item, const Tile& tile);
  void flush();

 private:
  /// Where a tile meets a slot.
  struct Piece {
    const CopyItem& item;
    size_t index;  ///< Of the slot, among the item's.
    Box box;
  };
  /// Elements of a piece that lie end to end in its slot, as far as the portion has their bytes.
  struct Run {
    int64_t offset_in_piece = 0;
    ByteRange in_file;
  };

  template <class Visit>
  void for_each_run(const Piece& piece, const Visit& visit) const;
  [[nodiscard]] const char* pack(const Box& box, const Tile& tile, const char* elements,
                                 int64_t width);
  void queue_piece(const Piece& piece, const char* elements, KnownCrcs& known);
  void count_losses(const Piece& piece, const Tile& tile);

  const CopyPlan& plan_;
  const Portion* portion_;
  Tally& tally_;
  WriteQueue queue_;
  Arena cast_;
  Arena packed_;
  const CopyItem* indexed_ = nullptr;
  std::optional<BoxIndex> index_;
};

/// Queues the bytes around the `index`th slot of an item.
void queue_frame(const CopyPlan& plan, const CopyItem& item, size_t index, uint32_t crc,
                 WriteQueue& queue);

}  // namespace shardkit
