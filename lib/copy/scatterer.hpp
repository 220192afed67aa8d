/// One thread's way from tiles to writes.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/bytes.hpp"
#include "lib/copy/output_ranges.hpp"
#include "lib/copy/output_sums.hpp"
#include "lib/geometry/box_index.hpp"
#include "lib/io/output_files.hpp"
#include "lib/read/walk.hpp"

namespace shardkit {

/// Gathers one thread's writes, so that neighbours in a file go out in one system call.
class WriteQueue {
 public:
  /// The queue keeps at most about `memory_bytes` of its own.
  WriteQueue(Writable& files, int64_t memory_bytes) : files_(files), memory_bytes_(memory_bytes) {}

  /// `bytes` must stay valid until the next flush(), which this may bring about.
  void add(uint32_t file, int64_t offset, std::string_view bytes);
  void add_owned(uint32_t file, int64_t offset, std::string bytes);

  void flush();

 private:
  struct Write {
    uint32_t file = 0;
    int64_t offset = 0;
    std::string_view bytes;
  };

  /// The position past the run of writes that starts at `first` and lies end to end in one file.
  [[nodiscard]] size_t end_of_run(size_t first) const;
  void write_run(size_t first) const;

  Writable& files_;
  int64_t memory_bytes_;
  int64_t used_bytes_ = 0;
  std::vector<Write> writes_;
  std::deque<std::string> owned_;
};

/// One thread's work on tiles: casts them and cuts them into the slots that they cross.
class Scatterer {
 public:
  /// Given `ranges`, it writes only the data within them, and leaves the frames to its caller.
  Scatterer(const CopyPlan& plan, const OutputRanges* ranges, const Budget& budget,
            OutputSums& sums, Writable& files);

  void take(const CopyItem& item, const Tile& tile);
  void flush();

 private:
  /// Where a tile meets a slot.
  struct Crossing {
    const CopyItem& item;
    size_t index;  ///< The slot's position among the item's slots.
    Box box;
  };
  /// Elements of a crossing that lie end to end in its slot, cut to the ranges that are being
  /// filled.
  struct Run {
    int64_t offset_in_crossing = 0;
    ByteRange in_file;
  };

  template <class Visit>
  void for_each_run(const Crossing& crossing, const Visit& visit) const;
  [[nodiscard]] const char* pack(const Box& box, const Tile& tile, const char* elements,
                                 int64_t width);
  void queue_crossing(const Crossing& crossing, const char* elements, KnownCrcs& known);
  void count_losses(const Crossing& crossing, const Tile& tile);

  const CopyPlan& plan_;
  const OutputRanges* ranges_;
  OutputSums& sums_;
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
