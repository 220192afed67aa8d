#include "lib/compare/summary.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "lib/base/sha256.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/numeric/statistics.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/storage_layouts.hpp"
#include "lib/read/walk.hpp"

namespace shardkit {

namespace {

Statistics statistics_of(const Moments& moments) {
  const auto known = [&](double value) {
    return moments.finite == 0 || std::isnan(value) ? std::nullopt : std::optional(value);
  };
  return {.min = known(moments.min),
          .max = known(moments.max),
          .mean = known(moments.mean),
          .standard_deviation = known(moments.standard_deviation()),
          .nans = moments.nans,
          .infinities = moments.infinities,
          .zeros = moments.zeros,
          .l2 = moments.norm()};
}

}  // namespace

std::vector<TensorSummary> summarize_tensors(const StateDict& state_dict, SummaryOptions wanted,
                                             const Runtime& runtime, Findings& warnings) {
  Source source(state_dict, runtime);
  if (wanted.statistics) source.set_budget(make_steady_budget(state_dict, runtime));
  read_storage_layouts(source);
  std::vector<WalkItem> items;
  for (const Entry& entry : state_dict.entries()) {
    if (source.storage_layout_of(entry).is_foreign()) {
      warnings.add(unreadable_warning(source, entry));
    } else if (entry.is_tensor) {
      items.push_back({.entry = &entry, .in_order = wanted.digests});
    }
  }

  make_room_for_bands(source, items);

  std::vector<Sha256> hashes(wanted.digests ? items.size() : 0);
  // Merged in the order of the tasks, so that rounding does not depend on which thread was quicker.
  std::map<std::pair<size_t, size_t>, Moments> by_item_and_task;
  std::vector<std::vector<double>> numbers(source.budget().workers);
  std::mutex mutex;
  const auto take = [&](int worker, const Tile& tile) {
    if (wanted.digests) hashes[tile.item].add(tile.elements);
    if (!wanted.statistics) return;
    const DType dtype = items[tile.item].entry->dtype;
    Moments of_tile;
    const size_t step = kDecodeBlock * element_bytes(dtype);
    for (size_t done = 0; done < tile.elements.size(); done += step) {
      decode_numbers(dtype, tile.elements.substr(done, step), numbers[worker]);
      of_tile.add(numbers[worker]);
    }
    const std::lock_guard lock(mutex);
    by_item_and_task[{tile.item, tile.task}].merge(of_tile);
  };
  ProgressMeter progress(runtime, walk_bytes(source, items));
  walk_tensors(source, items, {.take = take}, progress);
  verify_rest(source);

  std::vector<Moments> by_item(items.size());
  for (const auto& [item_and_task, part] : by_item_and_task) {
    const size_t item = item_and_task.first;
    by_item[item].merge(part);
  }
  std::vector<TensorSummary> summaries(state_dict.entries().size());
  for (size_t item = 0; item < items.size(); ++item) {
    TensorSummary& summary = summaries[state_dict.position_of(*items[item].entry)];
    if (wanted.digests) summary.sha256 = hashes[item].finish();
    if (wanted.statistics) summary.statistics = statistics_of(by_item[item]);
  }
  return summaries;
}

}  // namespace shardkit
