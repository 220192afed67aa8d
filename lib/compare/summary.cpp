#include "lib/compare/summary.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "lib/base/sha256.hpp"
#include "lib/compare/flattened.hpp"
#include "lib/compare/further_digests.hpp"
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

/// Nothing unless the object is a container, or a tensor, that another format would flatten.
std::optional<std::vector<ItemSummary>> summarize_items(const Entry& object, RecordReader& reader) {
  const std::optional<StateDict> flat = flatten_entry(object, reader);
  const Entry* itself = flat ? flat->find(object.key) : nullptr;
  if (!flat || (itself != nullptr && !itself->is_tensor)) return std::nullopt;
  // This runs on one of the job's threads, and has only that thread's share of the memory.
  Runtime runtime = reader.source().runtime();
  runtime.threads = 1;
  runtime.memory_bytes =
      std::max(runtime.memory_bytes / reader.source().budget().workers, least_memory(*flat));
  runtime.progress = {};
  Findings unused_warnings;
  std::vector<EntrySummary> summaries = summarize_entries(
      *flat, {.digests = true, .further_digests = true}, runtime, unused_warnings);
  std::vector<ItemSummary> items;
  for (const Entry& entry : flat->entries()) {
    items.push_back({entry, std::move(summaries[flat->position_of(entry)])});
    items.back().info.key.erase(0, object.key.size());
  }
  return items;
}

void add_further_digests(Source& source, std::vector<EntrySummary>& summaries) {
  std::vector<std::optional<std::string>> of_replicas = digest_unequal_replicas(source);
  PerWorker<RecordReader> readers(source.budget().workers);
  parallel_for(summaries.size(), source.budget().workers, [&](int worker, size_t position) {
    source.runtime().check_cancelled();
    const Entry& entry = source.state_dict().entries()[position];
    const StorageLayout& layout = source.storage_layout_of(entry);
    RecordReader& reader = readers.get(worker, source);
    EntrySummary& summary = summaries[position];
    if (!entry.is_tensor) {
      summary.sha256 = digest_of_records(entry, reader);
      summary.items = summarize_items(entry, reader);
      reader.drop_scratch();
    } else if (layout.is_foreign()) {
      summary.further_sha256[kRecordsDigest] = digest_of_records(entry, reader);
    } else if (layout.quantization) {
      summary.further_sha256[kScalesDigest] = digest_of_scales(scales_of(entry, reader));
    }
    if (std::optional<std::string>& digest = of_replicas[position]) {
      summary.further_sha256[kReplicasDigest] = std::move(*digest);
    }
  });
}

}  // namespace

std::vector<EntrySummary> summarize_entries(const StateDict& state_dict, SummaryOptions wanted,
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
  std::vector<NumberBlock> numbers(source.budget().workers);
  std::mutex mutex;
  const auto take = [&](int worker, const Tile& tile) {
    if (wanted.digests) hashes[tile.item].add(tile.elements);
    if (!wanted.statistics) return;
    const DType dtype = items[tile.item].entry->dtype;
    Moments of_tile;
    const size_t step = kDecodeBlock * element_bytes(dtype);
    for (size_t done = 0; done < tile.elements.size(); done += step) {
      numbers[worker].decode(dtype, tile.elements.substr(done, step));
      of_tile.add(numbers[worker]);
    }
    const std::lock_guard lock(mutex);
    by_item_and_task[{tile.item, tile.task}].merge(of_tile);
  };
  ProgressMeter progress(runtime, walk_bytes(source, items));
  walk_tensors(source, items, {.take = take}, progress);
  std::vector<EntrySummary> summaries(state_dict.entries().size());
  if (wanted.further_digests) add_further_digests(source, summaries);
  verify_rest(source);

  std::vector<Moments> by_item(items.size());
  for (const auto& [item_and_task, part] : by_item_and_task) {
    const size_t item = item_and_task.first;
    by_item[item].merge(part);
  }
  for (size_t item = 0; item < items.size(); ++item) {
    EntrySummary& summary = summaries[state_dict.position_of(*items[item].entry)];
    if (wanted.digests) summary.sha256 = hashes[item].finish();
    if (wanted.statistics) summary.statistics = statistics_of(by_item[item]);
  }
  return summaries;
}

}  // namespace shardkit
