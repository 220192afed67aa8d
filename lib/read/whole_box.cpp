#include "lib/read/whole_box.hpp"

#include <algorithm>

#include "lib/read/box_reader.hpp"
#include "lib/read/tiling.hpp"

namespace shardkit {
namespace {

/// How many elements of `box` lie in about a tile of the tensor. A few of its columns cost a slow
/// store as many requests as the whole rows do.
int64_t elements_per_task(const Source& source, const Entry& entry, BoxView box) {
  const int64_t tile_elements = source.budget().tile_bytes / element_bytes(entry.dtype);
  if (box.ndim() < 2 || !source.requests().is_slow()) return tile_elements;
  const int64_t rows = std::max<int64_t>(1, tile_elements / volume(Dims(entry.shape).subspan(1)));
  return std::min(tile_elements, rows * volume(box.sizes().subspan(1)));
}

}  // namespace

bool can_share_bands(const Source& source, const Entry& entry) {
  const StateDict& state_dict = source.state_dict();
  const auto is_compressed = [&](const Entry* one) { return state_dict.is_compressed(*one); };
  return std::ranges::none_of(state_dict.with_inputs({&entry, 1}), is_compressed) &&
         (!source.knows_storage_layouts() || source.transposed_strides(entry).empty());
}

void read_whole_box(Source& source, const Entry& entry, BoxView box, char* out,
                    ProgressMeter& progress) {
  if (box.empty()) return;
  std::vector<std::pair<Box, char*>> bands;
  for_each_band(box, elements_per_task(source, entry, box), entry.boxes(), [&](Box band) {
    char* const at = std::exchange(out, out + entry.box_bytes(band));
    bands.emplace_back(std::move(band), at);
  });
  PerWorker<BoxReader> readers(source.budget().workers);
  parallel_for(bands.size(), source.budget().workers, [&](int worker, size_t index) {
    const auto& [band, at] = bands[index];
    BoxReader& reader = readers.get(worker, source);
    reader.announce(entry, band);
    reader.read_ahead();
    reader.known_crcs().clear();
    reader.read(entry, band, at);
    reader.finish();
    progress.advance(entry.box_bytes(band));
  });
}

}  // namespace shardkit
