#include "lib/read/walk.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"
#include "lib/read/box_reader.hpp"
#include "lib/read/schedule.hpp"
#include "lib/read/tiling.hpp"

namespace shardkit {
namespace {

/// One thread of a walk.
class Walker {
 public:
  Walker(Source& source, int worker, std::span<const WalkItem> items, const Schedule& schedule,
         const TileConsumer& consumer, ProgressMeter& progress)
      : worker_(worker),
        items_(items),
        schedule_(schedule),
        consumer_(consumer),
        progress_(progress),
        band_bytes_(source.budget().band_bytes),
        reader_(source) {}

  void run(size_t task) {
    task_ = task;
    const size_t first_region = task == 0 ? 0 : schedule_.task_ends[task - 1];
    for (size_t i = first_region; i < schedule_.task_ends[task]; ++i) {
      const Region& region = schedule_.regions[i];
      const Cutting& cutting = schedule_.cuttings[region.item];
      const auto queue = [&](Box box) { add_tile({region.item, std::move(box)}, cutting); };
      const int64_t elements = cutting.tile_bytes / cutting.width;
      if (cutting.transposed) {
        for_each_block(region.box, elements, cutting.source_strides, queue);
      } else {
        for_each_band(region.box, elements, items_[region.item].entry->boxes(), queue);
      }
    }
    run_batch();
    reader_.finish();
    if (consumer_.finish_task) consumer_.finish_task(worker_);
  }

 private:
  void add_tile(Region tile, const Cutting& cutting) {
    // Even a scalar costs a record's headers, which must fit the buffers too.
    constexpr int64_t kHeaderBytes = 2 * kRecordEndBytes;
    const int64_t elements = volume(tile.box.sizes);
    const int64_t bytes = std::max(elements * cutting.width, kHeaderBytes);
    // The tile's records are read ahead into one band, where many small ones take most of the room.
    const Entry& entry = *items_[tile.item].entry;
    const int64_t elements_per_record =
        volume(entry.shape) / std::max<int64_t>(1, std::ssize(entry.boxes())) + 1;
    const int64_t stored_bytes =
        elements * cutting.width + ceil_div(elements, elements_per_record) * kHeaderBytes;
    if (batch_bytes_ + bytes > cutting.batch_bytes || stored_bytes_ + stored_bytes > band_bytes_) {
      run_batch();
    }
    stored_bytes_ += stored_bytes;
    batch_.push_back(std::move(tile));
    batch_bytes_ += bytes;
    largest_batch_ = std::max(largest_batch_, cutting.batch_bytes);
  }

  void run_batch() {
    if (batch_.empty()) return;
    for (const Region& tile : batch_) reader_.announce(*items_[tile.item].entry, tile.box);
    reader_.read_ahead();
    if (consumer_.announce) consumer_.announce(worker_, batch_);
    char* const begin = band_.get(largest_batch_).data();
    char* at = begin;
    for (const Region& tile : batch_) {
      const Entry& entry = *items_[tile.item].entry;
      const auto bytes = static_cast<size_t>(entry.box_bytes(tile.box));
      reader_.known_crcs().clear();
      reader_.read(entry, tile.box, at);
      consumer_.take(worker_, {tile.item, task_, tile.box, {at, bytes}, reader_.known_crcs()});
      at += bytes;
    }
    if (consumer_.flush) consumer_.flush(worker_);
    progress_.advance(at - begin);
    batch_.clear();
    batch_bytes_ = 0;
    stored_bytes_ = 0;
  }

  int worker_;
  std::span<const WalkItem> items_;
  const Schedule& schedule_;
  const TileConsumer& consumer_;
  ProgressMeter& progress_;
  int64_t band_bytes_;
  BoxReader reader_;
  Buffer band_;
  size_t task_ = 0;
  std::vector<Region> batch_;
  int64_t batch_bytes_ = 0;
  int64_t stored_bytes_ = 0;  ///< About what the batch takes in its files.
  int64_t largest_batch_ = 0;
};

}  // namespace

void make_room_for_bands(Source& source, std::span<const WalkItem> items) {
  int64_t wanted = 0;
  for (const WalkItem& item : items) {
    if (item.in_order) wanted = std::max(wanted, wanted_band_bytes(source, item));
  }
  source.set_budget(
      with_larger_bands(source.budget(), wanted, source.state_dict(), source.runtime()));
}

int64_t walk_bytes(const Source& source, std::span<const WalkItem> items) {
  return total_bytes(items) / source.runtime().team->size();
}

void walk_tensors(Source& source, std::span<const WalkItem> items, const TileConsumer& consumer,
                  ProgressMeter& progress) {
  walk_tensors(source, items, consumer, progress, *source.runtime().team);
}

void walk_tensors(Source& source, std::span<const WalkItem> items, const TileConsumer& consumer,
                  ProgressMeter& progress, const Team& team) {
  const Schedule schedule = make_schedule(source, items, team);
  const TaskRange mine = share_of(schedule.task_bytes, team);
  PerWorker<Walker> walkers(source.budget().workers);
  // The tasks are cut into runs, and the threads take one task from each run in turn.
  const int64_t runs = consumer.spreads_threads ? source.budget().workers : 1;
  const int64_t tasks_per_run = ceil_div(static_cast<int64_t>(mine.end - mine.begin), runs);
  parallel_for(runs * tasks_per_run, source.budget().workers, [&](int worker, size_t turn) {
    const size_t run = turn % runs;
    const size_t task = mine.begin + run * tasks_per_run + turn / runs;
    if (task >= mine.end) return;
    walkers.get(worker, source, worker, items, schedule, consumer, progress).run(task);
  });
}

}  // namespace shardkit
