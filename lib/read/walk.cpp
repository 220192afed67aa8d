#include "lib/read/walk.hpp"

#include <algorithm>
#include <deque>

#include "lib/geometry/strided.hpp"
#include "lib/read/box_reader.hpp"
#include "lib/read/tiling.hpp"
#include "lib/support/limits.hpp"

namespace shardkit {
namespace {

struct Region {
  size_t item = 0;
  Box box;
};

/// How one item is cut. Bytes are those of its widest form.
struct Cutting {
  int64_t width = 1;
  int64_t tile_bytes = 0;
  /// Tiles that are smaller than this wait for others, to share their reads and writes.
  int64_t batch_bytes = 0;
  bool transposed = false;
};

Box region_of(const WalkItem& item) { return item.region.value_or(whole_box(item.entry->shape)); }

/// How many of `boxes` lie side by side in one row of the tensor, judging by the first.
int64_t fan_out(Dims shape, const BoxList& boxes) {
  for (size_t i = 0; i < boxes.size() && !shape.empty(); ++i) {
    if (!boxes[i].empty())
      return ceil_div(volume(shape.subspan(1)), volume(boxes[i].sizes().subspan(1)));
  }
  return 1;
}

bool is_transposed(const WalkItem& item) {
  const Shape& shape = item.entry->shape;
  if (item.in_order || item.strides.size() != shape.size()) return false;
  int64_t inner_stride = 0;
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 1 || item.strides[dim] == 0) continue;
    if (item.strides[dim] < inner_stride) return true;
    inner_stride = item.strides[dim];
  }
  return false;
}

Cutting choose_cutting(const WalkItem& item, const Budget& budget) {
  // Square blocks of this size make runs of several pages in both directions.
  constexpr int64_t kTransposedBytes = 16 * kMiB;
  constexpr int64_t kLargestBatch = 4 * kMiB;
  const Entry& entry = *item.entry;
  int64_t fan = fan_out(entry.shape, entry.boxes);
  auto pieces = static_cast<int64_t>(entry.boxes.size());
  if (item.targets != nullptr) {
    fan = std::max(fan, fan_out(entry.shape, *item.targets));
    pieces = std::max(pieces, static_cast<int64_t>(item.targets->size()));
  }
  Cutting cutting{.width = std::max(element_bytes(entry.dtype), item.widest_element_bytes),
                  .transposed = is_transposed(item)};
  const int64_t wanted =
      cutting.transposed ? kTransposedBytes : std::min(fan, kGiB) * budget.request_bytes;
  cutting.tile_bytes = std::clamp(wanted, budget.tile_bytes, budget.band_bytes);
  const bool tiny_pieces = entry.tensor_bytes() < pieces * budget.request_bytes / 16;
  cutting.batch_bytes = tiny_pieces
                            ? std::clamp(kLargestBatch, cutting.tile_bytes, budget.band_bytes)
                            : cutting.tile_bytes;
  return cutting;
}

/// The regions of a walk, grouped into tasks of about equal size.
struct Schedule {
  std::vector<Cutting> cuttings;
  std::vector<Region> regions;
  std::vector<size_t> task_ends;
  std::vector<int64_t> task_bytes;
};

int64_t total_bytes(std::span<const WalkItem> items) {
  int64_t total = 0;
  for (const WalkItem& item : items) total += item.entry->box_bytes(region_of(item));
  return total;
}

Schedule make_schedule(const Source& source, std::span<const WalkItem> items) {
  // Enough tasks to share out evenly, each long enough to be worth its record headers.
  constexpr int64_t kTasksPerWorker = 16;
  constexpr int64_t kMostTasks = 1 << 16;
  const Budget& budget = source.budget();
  const int64_t total = total_bytes(items);
  const int64_t even = total / (kTasksPerWorker * budget.workers * source.runtime().team->size());
  const int64_t task_bytes =
      std::max({std::min(even, 32 * kMiB), total / kMostTasks, budget.tile_bytes});

  Schedule schedule;
  int64_t pending_bytes = 0;
  const auto end_task = [&] {
    schedule.task_ends.push_back(schedule.regions.size());
    schedule.task_bytes.push_back(std::exchange(pending_bytes, 0));
  };
  for (size_t index = 0; index < items.size(); ++index) {
    const WalkItem& item = items[index];
    const Entry& entry = *item.entry;
    const Cutting cutting = schedule.cuttings.emplace_back(choose_cutting(item, budget));
    const auto add = [&](Box box) {
      const int64_t bytes = entry.box_bytes(box);
      if (pending_bytes > 0 && pending_bytes + bytes > task_bytes) end_task();
      pending_bytes += bytes;
      if (bytes > 0) schedule.regions.push_back({index, std::move(box)});
    };
    const int64_t elements = std::max(task_bytes, cutting.tile_bytes) / cutting.width;
    if (item.in_order || item.region) {
      add(region_of(item));
    } else if (is_compressed(source.checkpoint(), entry)) {
      // A stream cannot be joined midway, so no two tasks may share a record.
      for_each_uncut_slab(entry.shape, elements, entry.boxes, add);
    } else if (cutting.transposed) {
      for_each_block(region_of(item), elements, item.strides, add);
    } else {
      for_each_band(region_of(item), elements, entry.boxes, add);
    }
  }
  if (pending_bytes > 0) end_task();
  return schedule;
}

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
        reader_(source) {}

  void run(size_t task) {
    task_ = task;
    for (size_t i = task == 0 ? 0 : schedule_.task_ends[task - 1]; i < schedule_.task_ends[task];
         ++i) {
      const Region& region = schedule_.regions[i];
      const Cutting& cutting = schedule_.cuttings[region.item];
      const auto queue = [&](Box box) { add_tile({region.item, std::move(box)}, cutting); };
      const int64_t elements = cutting.tile_bytes / cutting.width;
      if (cutting.transposed) {
        for_each_block(region.box, elements, items_[region.item].strides, queue);
      } else {
        for_each_band(region.box, elements, items_[region.item].entry->boxes, queue);
      }
    }
    run_batch();
    reader_.finish();
    if (consumer_.finish_task) consumer_.finish_task(worker_);
  }

 private:
  void add_tile(Region tile, const Cutting& cutting) {
    // Even a scalar costs a record's headers, which must fit the buffers too.
    const int64_t bytes = std::max(volume(tile.box.sizes) * cutting.width, 2 * kKiB);
    if (batch_bytes_ + bytes > cutting.batch_bytes) run_batch();
    batch_.push_back(std::move(tile));
    batch_bytes_ += bytes;
    largest_batch_ = std::max(largest_batch_, cutting.batch_bytes);
  }

  void run_batch() {
    if (batch_.empty()) return;
    std::vector<uint32_t> small_records;
    for (const Region& tile : batch_) {
      reader_.list_small_records(*items_[tile.item].entry, tile.box, small_records);
    }
    reader_.records().read_ahead(std::move(small_records));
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
  }

  int worker_;
  std::span<const WalkItem> items_;
  const Schedule& schedule_;
  const TileConsumer& consumer_;
  ProgressMeter& progress_;
  BoxReader reader_;
  Buffer band_;
  size_t task_ = 0;
  std::vector<Region> batch_;
  int64_t batch_bytes_ = 0;
  int64_t largest_batch_ = 0;
};

}  // namespace

bool is_compressed(const Checkpoint& checkpoint, const Entry& entry) {
  return std::any_of(entry.chunks.begin(), entry.chunks.end(), [&](const Chunk& chunk) {
    return chunk.record != kNone && checkpoint.records[chunk.record].codec != Codec::none;
  });
}

int64_t walk_bytes(const Source& source, std::span<const WalkItem> items) {
  return total_bytes(items) / source.runtime().team->size();
}

void walk_tensors(Source& source, std::span<const WalkItem> items, const TileConsumer& consumer,
                  ProgressMeter& progress) {
  const Schedule schedule = make_schedule(source, items);
  const TaskRange mine = share_of(schedule.task_bytes, *source.runtime().team);
  std::vector<std::optional<Walker>> walkers(source.budget().workers);
  parallel_for(mine.end - mine.begin, source.budget().workers, [&](int worker, size_t task) {
    if (!walkers[worker])
      walkers[worker].emplace(source, worker, items, schedule, consumer, progress);
    walkers[worker]->run(mine.begin + task);
  });
}

}  // namespace shardkit
