#include "lib/compare/summary.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "lib/numeric/decode.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/walk.hpp"
#include "lib/support/sha256.hpp"

namespace shardkit {

void Statistics::add(std::span<const double> numbers) {
  // Two passes over a block that is in the cache: exact where a running sum of squares is not.
  Statistics block;
  double sum = 0;
  for (const double number : numbers) {
    if (!std::isfinite(number)) {
      ++(std::isnan(number) ? block.nans : block.infinities);
      continue;
    }
    block.zeros += number == 0 ? 1 : 0;
    block.min = std::min(block.min, number);
    block.max = std::max(block.max, number);
    sum += number;
  }
  block.finite = std::ssize(numbers) - block.nans - block.infinities;
  block.mean = block.finite > 0 ? sum / static_cast<double>(block.finite) : 0;
  for (const double number : numbers) {
    if (std::isfinite(number)) {
      block.squared_deviations += (number - block.mean) * (number - block.mean);
    }
  }
  merge(block);
}

void Statistics::merge(const Statistics& other) {
  nans += other.nans;
  infinities += other.infinities;
  if (other.finite == 0) return;
  const double share =
      static_cast<double>(other.finite) / static_cast<double>(finite + other.finite);
  const double shift = other.mean - mean;
  squared_deviations += other.squared_deviations +
                        (finite > 0 ? shift * shift * share * static_cast<double>(finite) : 0);
  mean += shift * share;
  finite += other.finite;
  zeros += other.zeros;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
}

double Statistics::standard_deviation() const {
  return finite < 2 ? std::numeric_limits<double>::quiet_NaN()
                    : std::sqrt(squared_deviations / static_cast<double>(finite - 1));
}

std::vector<TensorSummary> summarize_tensors(const Checkpoint& checkpoint, bool digests,
                                             bool statistics, const Runtime& runtime,
                                             Findings& warnings) {
  Source source(checkpoint, runtime);
  const std::vector<TensorHeader> headers = peek_first_headers(source);
  std::vector<WalkItem> items;
  for (size_t i = 0; i < headers.size(); ++i) {
    const Entry& entry = checkpoint.entries[i];
    if (!headers[i].foreign_type.empty()) {
      warnings.add(unreadable_warning(entry, headers[i]));
    } else if (entry.is_tensor) {
      items.push_back({.entry = &entry, .strides = headers[i].view.strides, .in_order = digests});
    }
  }

  std::vector<Sha256> hashes(digests ? items.size() : 0);
  // Merged in the order of the tasks, so that rounding does not depend on which thread was quicker.
  std::map<std::pair<size_t, size_t>, Statistics> by_item_and_task;
  std::vector<std::vector<double>> numbers(source.budget().workers);
  std::mutex mutex;
  const auto take = [&](int worker, const Tile& tile) {
    if (digests) hashes[tile.item].add(tile.elements);
    if (!statistics) return;
    const DType dtype = items[tile.item].entry->dtype;
    Statistics of_tile;
    for (size_t done = 0, step = kDecodeBlock * element_bytes(dtype); done < tile.elements.size();
         done += step) {
      decode_numbers(dtype, tile.elements.substr(done, step), numbers[worker]);
      of_tile.add(numbers[worker]);
    }
    const std::lock_guard lock(mutex);
    by_item_and_task[{tile.item, tile.task}].merge(of_tile);
  };
  ProgressMeter progress(runtime, walk_bytes(source, items));
  walk_tensors(source, items, {.take = take}, progress);
  verify_rest(source);

  std::vector<TensorSummary> summaries(checkpoint.entries.size());
  const auto summary_of = [&](size_t item) -> TensorSummary& {
    return summaries[checkpoint.position_of(*items[item].entry)];
  };
  for (size_t item = 0; item < items.size(); ++item) {
    if (digests) summary_of(item).sha256 = hashes[item].finish();
    if (statistics) summary_of(item).statistics.emplace();
  }
  for (const auto& [where, part] : by_item_and_task) {
    summary_of(where.first).statistics->merge(part);
  }
  return summaries;
}

}  // namespace shardkit
