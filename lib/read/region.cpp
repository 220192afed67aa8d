#include "lib/read/region.hpp"

#include "lib/model/index_check.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/walk.hpp"
#include "lib/text/format.hpp"
#include "shardkit/checkpoint.hpp"

namespace shardkit {

Checkpoint isolate(const Checkpoint& checkpoint, const Entry& entry) {
  check_index(checkpoint, &entry).require_no_errors();
  Checkpoint alone{.format = checkpoint.format,
                   .path = checkpoint.path,
                   .folder = checkpoint.folder,
                   .entries = {entry},
                   .files = checkpoint.files,
                   .make_parser = checkpoint.make_parser,
                   .has_data = checkpoint.has_data};
  alone.entries[0].replicas.clear();
  std::unordered_map<uint32_t, uint32_t> renumbered;
  for (Chunk& chunk : alone.entries[0].chunks) {
    if (chunk.view != kNone) chunk.view = alone.add_view(checkpoint.views[chunk.view]);
    if (chunk.record == kNone) continue;
    const auto [record, is_new] = renumbered.try_emplace(chunk.record);
    if (is_new) record->second = alone.add_record(checkpoint.records[chunk.record]);
    chunk.record = record->second;
  }
  return alone;
}

void read_region(const Checkpoint& checkpoint, const Entry& entry, const Box& box,
                 const Runtime& runtime, const std::function<void(std::string_view)>& take) {
  if (!entry.is_tensor) throw_cannot_run("{} is no tensor", quote(entry.key));
  const Checkpoint alone = isolate(checkpoint, entry);
  if (!has_ndim(box, entry.shape.size()) || !within_bounds(box, entry.shape)) {
    throw_cannot_run("offsets {} and sizes {} are not within {} of shape {}",
                     format_shape(box.offsets), format_shape(box.sizes), quote(entry.key),
                     format_shape(entry.shape));
  }
  Source source(alone, runtime);
  const std::vector<WalkItem> items{
      {.entry = alone.entries.data(), .in_order = true, .region = box}};
  ProgressMeter progress(runtime, walk_bytes(source, items));
  walk_tensors(source, items, {.take = [&](int, const Tile& tile) { take(tile.elements); }},
               progress);
  if (box.sizes == entry.shape) verify_rest(source);
}

void read_box(const Checkpoint& checkpoint, const std::string& key, const Box& box,
              std::span<std::byte> out, const Resources& resources) {
  const Entry& entry = checkpoint.entry(key);
  const std::optional<int64_t> count = checked_volume(box.sizes);
  const auto width = static_cast<size_t>(element_bytes(entry.dtype));
  if (!count || out.size() % width != 0 || out.size() / width != static_cast<size_t>(*count)) {
    throw_cannot_run("a buffer of {} bytes does not suit {} {}", out.size(),
                     dtype_name(entry.dtype), format_shape(box.sizes));
  }
  read_region(checkpoint, entry, box, Runtime{resources}, [&](std::string_view elements) {
    std::memcpy(out.data(), elements.data(), elements.size());
    out = out.subspan(elements.size());
  });
}

std::vector<EntryInfo> list_entries(const Checkpoint& checkpoint) {
  if (checkpoint.incomplete) check_structure(checkpoint).require_no_errors();
  return {checkpoint.entries.begin(), checkpoint.entries.end()};
}

}  // namespace shardkit
