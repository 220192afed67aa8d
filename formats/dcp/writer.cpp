#include "formats/dcp/writer.hpp"

#include <functional>
#include <numeric>

#include "formats/dcp/frameworks.hpp"
#include "formats/dcp/index_writer.hpp"
#include "formats/dcp/reader.hpp"
#include "formats/torch_save/records.hpp"
#include "lib/base/huge_pages.hpp"
#include "lib/base/text.hpp"
#include "lib/geometry/box_index.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/read/side_files.hpp"

namespace shardkit::dcp {
namespace {

/// Objects, and tensors whose records hold more than we can rebuild, are copied byte for byte.
bool is_copied_whole(const WriteJob& job, const Entry& entry) {
  return !entry.is_tensor || job.source.form_of(entry).is_foreign() ||
         (is_quantized(entry.dtype) && !entry.traits().quantization);
}

/// The plan kept this entry's chunks, so `box` is one of them. An empty one may lack a record, and
/// then gets another's, of which a loader reads nothing.
ChunkRef chunk_to_copy(const Entry& entry, const BoxIndex& index, BoxView box) {
  const auto has_record = [&](uint32_t chunk) { return entry.chunks()[chunk].record != kNone; };
  std::vector<uint32_t> candidates = index.find(box);
  if (box.empty()) {
    // The search cannot be relied on to find an empty box.
    candidates.resize(entry.chunks().size());
    std::iota(candidates.begin(), candidates.end(), 0);
  }
  std::erase_if(candidates, std::not_fn(has_record));
  for (const uint32_t chunk : candidates) {
    if (same_box(entry.boxes()[chunk], box)) return {&entry, chunk};
  }
  if (!box.empty() || candidates.empty()) {
    throw_cannot_run("{} has no record to copy", quote(entry.key));
  }
  return {&entry, candidates[0]};
}

void add_whole_records(CopyPlan& plan, RecordReader& reader, const Entry& entry,
                       const Entry& planned) {
  const StateDict& state_dict = reader.source().state_dict();
  CopyItem& item = plan.add_item(entry, entry.dtype);
  std::optional<BoxIndex> index;
  if (entry.is_tensor) index.emplace(entry.boxes());
  for (size_t i = 0; i < planned.chunks().size(); ++i) {
    const ChunkRef chunk =
        index ? chunk_to_copy(entry, *index, planned.boxes()[i]) : ChunkRef{&entry, 0};
    const Record& record = state_dict.record(chunk.chunk().record);
    const int64_t length = record.codec == Codec::none ? record.stored.length
                                                       : read_whole_record(reader, chunk)->size();
    reader.drop_scratch();
    item.excerpts.push_back({.chunk = chunk.copy});
    plan.append_slot(planned.chunks()[i].rank, length);
  }
}

void add_boxes(CopyPlan& plan, const Entry& entry, DType dtype, const Entry& planned) {
  CopyItem& item = plan.add_item(entry, dtype);
  item.boxes = planned.boxes();
  Frame frame;
  for (size_t i = 0; i < planned.chunks().size(); ++i) {
    const Dims sizes = planned.boxes()[i].sizes();
    if (i == 0 || !same_dims(sizes, planned.boxes()[i - 1].sizes())) {
      frame = torch_save::frame_tensor(dtype, sizes, entry.traits().quantization, /*crc=*/0);
    }
    plan.append_slot(planned.chunks()[i].rank, volume(sizes) * element_bytes(dtype),
                     frame.head.size(), frame.tail.size());
  }
}

void warn_of_dropped(const WriteJob& job, const IndexExtras& extras) {
  if (extras.attribute_names.contains("all_local_plans")) {
    job.warnings.add(make_finding(
        Code::dropped,
        {.message =
             "the cached save plans (all_local_plans) describe the old files, and are left out"}));
  }
  if (job.state_dict().origin().folder.has_file(kChecksumManifest)) {
    job.warnings.add(make_finding(
        Code::dropped, {.message = fmt::format("{} describes the old files, and is left out",
                                               kChecksumManifest)}));
  }
}

}  // namespace

int64_t record_bytes(DType dtype, Dims sizes) {
  const Frame frame = torch_save::frame_tensor(dtype, sizes, std::nullopt, /*crc=*/0);
  return std::ssize(frame.head) + volume(sizes) * element_bytes(dtype) + std::ssize(frame.tail);
}

CopyPlan plan_checkpoint(const WriteJob& job) {
  const SavePlan& target = job.save_plan;
  const StateDict& state_dict = job.state_dict();
  CopyPlan plan{.zstd_level = job.options.zstd_level};
  for (int rank = 0; rank < target.world_size; ++rank) plan.add_file(data_file_name(rank));
  const uint32_t index_file = plan.add_file(kIndexName);
  plan.index_file = index_file;

  RecordReader reader(job.source);
  std::vector<IndexedEntry> indexed;
  reserve_huge(indexed, state_dict.entries().size());
  reserve_huge(plan.items, state_dict.entries().size());
  size_t slot_count = 0;
  for (const Entry& planned : target.entries) slot_count += planned.chunks().size();
  reserve_huge(plan.slots, slot_count);
  for (size_t i = 0; i < state_dict.entries().size(); ++i) {
    const Entry& entry = state_dict.entries()[i];
    indexed.push_back({.source = &entry,
                       .boxes = target.entries[i].boxes(),
                       .dtype = job.dtype(entry),
                       .first_slot = plan.slots.size()});
    if (is_copied_whole(job, entry)) {
      add_whole_records(plan, reader, entry, target.entries[i]);
    } else {
      add_boxes(plan, entry, job.dtype(entry), target.entries[i]);
    }
  }
  plan.add_side_files(list_side_files(state_dict));

  const auto* extras = dynamic_cast<const IndexExtras*>(state_dict.origin().extras.get());
  if (extras != nullptr) warn_of_dropped(job, *extras);
  plan.frame = [](const CopyItem& item, size_t index, uint32_t crc) {
    return torch_save::frame_tensor(item.dtype, item.boxes[index].sizes(),
                                    item.entry->traits().quantization, crc);
  };
  plan.make_index = [extras, indexed = std::move(indexed)](const CopyPlan& finished,
                                                           const CopyResult& result) {
    return encode_index(indexed, finished, result, extras);
  };
  return plan;
}

}  // namespace shardkit::dcp
