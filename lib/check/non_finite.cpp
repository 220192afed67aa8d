#include "lib/check/non_finite.hpp"

#include <cmath>

#include "lib/base/text.hpp"
#include "lib/numeric/decode.hpp"

namespace shardkit {
namespace {

NonFinite count_in_tile(const Entry& entry, const Tile& tile, std::vector<double>& numbers) {
  const DTypeTraits& traits = traits_of(entry.dtype);
  NonFinite found;
  if (are_all_finite(entry.dtype, tile.elements)) return found;
  for (int64_t done = 0; done * traits.bytes < std::ssize(tile.elements); done += kDecodeBlock) {
    decode_numbers(entry.dtype,
                   tile.elements.substr(done * traits.bytes, kDecodeBlock * traits.bytes), numbers);
    for (int64_t i = 0; i < std::ssize(numbers); ++i) {
      if (std::isfinite(numbers[i])) continue;
      if (!found.any()) {
        found.first = offset_in(whole_box(entry.shape), row_major_strides(entry.shape),
                                position_in(tile.box, done + i / traits.components));
      }
      if (std::isnan(numbers[i])) {
        ++found.nans;
      } else {
        ++found.infinities;
      }
    }
  }
  return found;
}

}  // namespace

std::vector<NonFinite> count_non_finite(Source& source, std::span<const WalkItem> items) {
  std::vector<NonFinite> found(items.size());
  std::vector<std::vector<double>> numbers(source.budget().workers);
  std::mutex mutex;
  ProgressMeter progress(source.runtime(), walk_bytes(source, items));
  const auto take = [&](int worker, const Tile& tile) {
    const NonFinite in_tile = count_in_tile(*items[tile.item].entry, tile, numbers[worker]);
    const std::lock_guard lock(mutex);
    found[tile.item].merge(in_tile);
  };
  walk_tensors(source, items, {.take = take}, progress);
  return found;
}

std::string describe_non_finite(const Entry& entry, const NonFinite& found) {
  return fmt::format("{} NaN and {} Inf, the first at {}", format_count(found.nans),
                     format_count(found.infinities),
                     format_shape(position_in(whole_box(entry.shape), found.first)));
}

}  // namespace shardkit
