#include "lib/check/zero_chunks.hpp"

#include <algorithm>

#include "lib/base/gather.hpp"
#include "lib/numeric/zeros.hpp"

namespace shardkit {
namespace {

bool is_trained_matrix(const Entry& entry) {
  return (entry.role == EntryRole::weight || entry.role == EntryRole::optimizer_state) &&
         std::ranges::count_if(entry.shape, [](int64_t size) { return size > 1; }) >= 2 &&
         entry.tensor_bytes() > 0;
}

/// The place in the row-major `frame` of the first element that it shares with `box`.
int64_t first_shared_element(BoxView frame, BoxView box) {
  int64_t place = 0;
  for (size_t dim = 0; dim < frame.ndim(); ++dim) {
    place = place * frame.size(dim) + std::max<int64_t>(0, box.begin(dim) - frame.begin(dim));
  }
  return place;
}

/// Whether the tile has anything but zeros within `box`, which crosses it.
bool has_values_in(const Tile& tile, DType dtype, BoxView box) {
  const int64_t width = element_bytes(dtype);
  const auto has_values = [&](int64_t first, int64_t count) {
    return !are_all_zeros(dtype, tile.elements.substr(first * width, count * width));
  };
  // In a trained matrix the first element nearly always settles it.
  if (has_values(first_shared_element(tile.box, box), 1)) return true;
  const Box shared = intersection(tile.box, box);
  const Shape strides = row_major_strides(tile.box.sizes());
  const int64_t run = run_length(shared, tile.box);
  for (int64_t done = 0, total = volume(shared.sizes); done < total; done += run) {
    if (has_values(offset_in(tile.box, strides, position_in(shared, done)), run)) return true;
  }
  return false;
}

}  // namespace

ZeroWatcher::ZeroWatcher(const Source& source, std::span<const WalkItem> items)
    : source_(source), items_(items) {
  size_t count = 0;
  first_chunks_.reserve(items.size());
  for (const WalkItem& item : items) {
    const bool is_watched = is_trained_matrix(*item.entry);
    first_chunks_.push_back(is_watched ? count : kNotWatched);
    if (is_watched) count += item.entry->chunks().size();
  }
  has_values_ = std::vector<std::atomic<bool>>(count);
}

void ZeroWatcher::take(const Tile& tile) {
  const size_t first = first_chunks_[tile.item];
  if (first == kNotWatched) return;
  const Entry& entry = *items_[tile.item].entry;
  // Only then is a tile one stretch of the rows.
  const bool comes_in_bands = source_.transposed_strides(entry).empty();
  for (uint32_t chunk = 0; chunk < entry.chunks().size(); ++chunk) {
    const BoxView box = entry.boxes()[chunk];
    if (!crosses(box, tile.box) || box.empty()) continue;
    std::atomic<bool>& has_values = has_values_[first + chunk];
    if (!has_values && has_values_in(tile, entry.dtype, box)) has_values = true;
    if (comes_in_bands) look_for_runs(tile, chunk);
  }
}

void ZeroWatcher::look_for_runs(const Tile& tile, uint32_t chunk) {
  const Entry& entry = *items_[tile.item].entry;
  const auto stored = UncheckedChunk::of(source_.state_dict(), {&entry, chunk});
  if (!stored) return;
  const BoxView box = entry.boxes()[chunk];
  const int64_t in_tile = first_shared_element(tile.box, box) * stored->element_bytes;
  const int64_t in_chunk = first_shared_element(box, tile.box) * stored->element_bytes;
  ZeroRuns runs;
  runs.add(*stored, stored->in_file.offset + in_chunk,
           tile.elements.substr(in_tile, stored->in_file.length - in_chunk));
  if (runs.empty()) return;
  const std::lock_guard lock(mutex_);
  runs_[first_chunks_[tile.item] + chunk].merge(runs);
}

std::vector<MatrixZeros> ZeroWatcher::pool() && {
  Team& team = *source_.runtime().team;
  using Flags = std::vector<std::uint8_t>;
  gather(team, Flags(has_values_.begin(), has_values_.end()), [&](const Flags& of_member) {
    for (size_t chunk = 0; chunk < of_member.size(); ++chunk) {
      if (of_member[chunk] != 0) has_values_[chunk].store(true, std::memory_order_relaxed);
    }
  });
  std::map<size_t, ZeroRuns> all_runs;
  gather(team, std::move(runs_), [&](const std::map<size_t, ZeroRuns>& of_member) {
    for (const auto& [chunk, runs] : of_member) all_runs[chunk].merge(runs);
  });
  if (!team.leads()) return {};

  std::vector<MatrixZeros> matrices;
  for (size_t item = 0; item < items_.size(); ++item) {
    if (first_chunks_[item] == kNotWatched) continue;
    const Entry& entry = *items_[item].entry;
    MatrixZeros& matrix = matrices.emplace_back(MatrixZeros{.entry = &entry});
    for (uint32_t chunk = 0; chunk < entry.chunks().size(); ++chunk) {
      const size_t number = first_chunks_[item] + chunk;
      if (!has_values_[number]) {
        if (!entry.boxes()[chunk].empty()) matrix.zero_chunks.push_back(chunk);
        continue;
      }
      matrix.has_values = true;
      const auto runs = all_runs.find(number);
      if (runs == all_runs.end()) continue;
      const UncheckedChunk stored =
          UncheckedChunk::of(source_.state_dict(), {&entry, chunk}).value();
      if (const auto lost = std::move(runs->second).find_lost_range(stored)) {
        matrix.lost_ranges.emplace_back(chunk, *lost);
      }
    }
  }
  return matrices;
}

}  // namespace shardkit
