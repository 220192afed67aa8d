#include "lib/read/schedule.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"
#include "lib/geometry/strided.hpp"
#include "lib/read/sequential_groups.hpp"
#include "lib/read/tiling.hpp"

namespace shardkit {
namespace {

Box region_of(const WalkItem& item) { return item.region.value_or(whole_box(item.entry->shape)); }

/// How many of `boxes` lie side by side in one row of the tensor, judging by the first.
int64_t fan_out(Dims shape, const BoxList& boxes) {
  for (size_t i = 0; i < boxes.size() && !shape.empty(); ++i) {
    if (!boxes[i].empty()) {
      return ceil_div(volume(shape.subspan(1)), volume(boxes[i].sizes().subspan(1)));
    }
  }
  return 1;
}

/// Returns no strides unless the entry or its counterpart is known to be transposed.
Dims strides_if_transposed(const Source& source, const WalkItem& item) {
  const Dims own = source.knows_storage_layouts() ? source.transposed_strides(*item.entry) : Dims();
  return own.empty() ? item.other_strides : own;
}

Cutting choose_cutting(const Source& source, const WalkItem& item) {
  // Square blocks of this size make runs of several pages in both directions. The largest
  // matrix of a GPT-OSS expert fits one whole, and is then written with one request.
  constexpr int64_t kTransposedBytes = 32 * kMiB;
  constexpr int64_t kLargestBatch = 4 * kMiB;
  const Budget& budget = source.budget();
  const Entry& entry = *item.entry;
  int64_t fan = fan_out(entry.shape, entry.boxes());
  auto box_count = static_cast<int64_t>(entry.boxes().size());
  if (item.targets != nullptr) {
    fan = std::max(fan, fan_out(entry.shape, *item.targets));
    box_count = std::max(box_count, static_cast<int64_t>(item.targets->size()));
  }
  for (const Entry* input : source.state_dict().inputs_of({&entry, 1})) {
    if (input->shape == entry.shape) fan = std::max(fan, fan_out(entry.shape, input->boxes()));
  }
  Cutting cutting{
      .width = std::max(element_bytes(entry.dtype), item.widest_element_bytes),
  };
  int64_t wanted = std::min(fan, kGiB) * budget.request_bytes;
  if (item.in_order) {
    wanted = std::max(wanted, wanted_band_bytes(source, item));
  } else {
    cutting.source_strides = strides_if_transposed(source, item);
    cutting.transposed = !cutting.source_strides.empty();
    if (cutting.transposed) wanted = kTransposedBytes;
  }
  cutting.tile_bytes = std::clamp(wanted, budget.tile_bytes, budget.band_bytes);
  const bool has_tiny_boxes = entry.tensor_bytes() < box_count * budget.request_bytes / 16;
  cutting.batch_bytes = has_tiny_boxes
                            ? std::clamp(kLargestBatch, cutting.tile_bytes, budget.band_bytes)
                            : cutting.tile_bytes;
  return cutting;
}

/// Whether the targets are runs of whole rows that hold each row once, of `least_bytes` on average.
/// Cutting at thinner ones would shorten the reads.
bool has_slab_targets(const WalkItem& item, int64_t least_bytes) {
  if (item.targets == nullptr || item.targets->size() < 2 || item.entry->shape.empty()) {
    return false;
  }
  const Shape& shape = item.entry->shape;
  int64_t rows = 0;
  for (size_t i = 0; i < item.targets->size(); ++i) {
    const BoxView target = (*item.targets)[i];
    if (target.begin(0) != rows || !same_dims(target.sizes().subspan(1), Dims(shape).subspan(1))) {
      return false;
    }
    rows = target.end(0);
  }
  return rows == shape[0] &&
         item.entry->tensor_bytes() >= least_bytes * static_cast<int64_t>(item.targets->size());
}

/// Visits a band of each target in turn. Threads that take neighbouring tasks then write different
/// files, and do not wait for each other's lock on one file.
void for_each_band_by_turns(const WalkItem& item, int64_t most_elements, const BoxVisitor& visit) {
  std::vector<std::vector<Box>> by_turn;
  for (size_t i = 0; i < item.targets->size(); ++i) {
    size_t turn = 0;
    for_each_band((*item.targets)[i], most_elements, BoxList(), [&](Box band) {
      if (turn == by_turn.size()) by_turn.emplace_back();
      by_turn[turn].push_back(std::move(band));
      ++turn;
    });
  }
  for (std::vector<Box>& bands : by_turn) {
    for (Box& band : bands) visit(std::move(band));
  }
}

}  // namespace

int64_t wanted_band_bytes(const Source& source, const WalkItem& item) {
  const Dims strides = strides_if_transposed(source, item);
  if (strides.empty()) return 0;
  // A band makes runs in the source that are only as long as it is high.
  constexpr int64_t kRunBytes = 4 * kKiB;
  const Box region = region_of(item);
  const int64_t width = element_bytes(item.entry->dtype);
  int64_t band = volume(region.sizes);
  for (int64_t run = 1; const size_t dim : dims_by_stride(strides)) {
    if (region.sizes[dim] <= 1) continue;
    run *= region.sizes[dim];
    if (run * width < kRunBytes) continue;
    const bool is_outermost = volume(Dims(region.sizes).first(dim)) == 1;
    if (is_outermost) band = band / run * (kRunBytes / width);
    break;
  }
  return band * width;
}

int64_t total_bytes(std::span<const WalkItem> items) {
  int64_t total = 0;
  for (const WalkItem& item : items) total += item.entry->box_bytes(region_of(item));
  return total;
}

Schedule make_schedule(const Source& source, std::span<const WalkItem> items, const Team& team) {
  // Enough tasks to share out evenly, each long enough to be worth its record headers.
  constexpr int64_t kTasksPerWorker = 16;
  constexpr int64_t kMostTasks = 1 << 16;
  constexpr int64_t kUsualTaskBytes = 32 * kMiB;
  constexpr int64_t kChunkTaskBytes = 4 * kMiB;
  const Budget& budget = source.budget();
  const int64_t total = total_bytes(items);
  const int64_t even_share = total / (kTasksPerWorker * budget.planned_workers * team.size());
  const int64_t least_task_bytes = std::max(total / kMostTasks, budget.tile_bytes);
  const int64_t task_bytes = std::max(std::min(even_share, kUsualTaskBytes), least_task_bytes);

  Schedule schedule;
  int64_t pending_bytes = 0;
  const auto end_task = [&] {
    schedule.task_ends.push_back(schedule.regions.size());
    schedule.task_bytes.push_back(pending_bytes);
    pending_bytes = 0;
  };
  const auto make_room = [&](int64_t bytes) {
    if (pending_bytes > 0 && pending_bytes + bytes > task_bytes) end_task();
  };
  const auto add_region = [&](size_t index, Box box) {
    const int64_t bytes = items[index].entry->box_bytes(box);
    pending_bytes += bytes;
    if (bytes > 0) schedule.regions.push_back({index, std::move(box)});
  };

  std::vector<bool> is_grouped(items.size());
  for (const std::vector<size_t>& group : group_by_sequential_records(source.state_dict(), items)) {
    make_room(items[group[0]].entry->box_bytes(region_of(items[group[0]])));
    for (const size_t index : group) {
      add_region(index, region_of(items[index]));
      is_grouped[index] = true;
    }
  }
  for (size_t index = 0; index < items.size(); ++index) {
    const WalkItem& item = items[index];
    const Entry& entry = *item.entry;
    const Cutting cutting = choose_cutting(source, item);
    schedule.cuttings.push_back(cutting);
    if (is_grouped[index]) continue;
    const auto add = [&](Box box) {
      make_room(entry.box_bytes(box));
      add_region(index, std::move(box));
    };
    const int64_t elements = std::max(task_bytes, cutting.tile_bytes) / cutting.width;
    const bool is_compressed = source.state_dict().is_compressed(entry);
    if (item.in_order || (item.region && is_compressed)) {
      add(region_of(item));
    } else if (is_compressed) {
      // A compressed record can be read only from its start, so no two tasks may share a record.
      for_each_uncut_slab(entry.shape, elements, entry.boxes(), add);
    } else if (cutting.transposed) {
      for_each_block(region_of(item), elements, cutting.source_strides, add);
    } else if (item.is_by_target || (!item.region && has_slab_targets(item, cutting.tile_bytes))) {
      // Chunks may be of any sizes, and only tasks of about one length keep to their turns.
      const int64_t even = std::max(least_task_bytes, kChunkTaskBytes) / cutting.width;
      for_each_band_by_turns(item, item.is_by_target ? std::min(even, elements) : elements,
                             [&](Box band) {
                               add(std::move(band));
                               if (pending_bytes >= least_task_bytes) end_task();
                             });
    } else {
      for_each_band(region_of(item), elements, entry.boxes(), add);
    }
  }
  if (pending_bytes > 0) end_task();
  return schedule;
}

}  // namespace shardkit
