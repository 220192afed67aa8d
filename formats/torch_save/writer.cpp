#include <algorithm>
#include <deque>

#include "formats/torch_save/archive_set.hpp"
#include "formats/torch_save/nesting.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/record_reader.hpp"

namespace shardkit::torch_save {
namespace {

bool has_number_as_name(const Entry& entry) {
  return std::ranges::any_of(entry.unpack_path(), [](const PathStep& step) {
    return !step.enters_list() && parse_integer(step.text());
  });
}

void require_one_scale(const WriteJob& job, RecordReader& reader, const Entry& entry) {
  for_each_copy(entry, [&](ChunkRef chunk) {
    if (chunk.box().empty()) return;
    const TensorHeader header =
        with_file_context(job.state_dict(), chunk, [&] { return reader.peek_header(chunk); });
    if (header.quantization != job.source.storage_layout_of(entry).quantization) {
      throw_cannot_run(
          "the chunks of {} have different scales, so they make no one tensor; leave it out with "
          "--exclude",
          quote(entry.key));
    }
  });
}

ChunkRef only_chunk(const WriteJob& job, const Entry& entry) {
  for (uint32_t i = 0; i < entry.chunks().size(); ++i) {
    if (same_dims(entry.boxes()[i].sizes(), entry.shape)) return {&entry, i};
  }
  throw_cannot_run(
      "{} is a {} in several chunks, which cannot be joined; leave it out with --exclude",
      quote(entry.key), printable(job.source.storage_layout_of(entry).foreign_type));
}

bool is_copied_as_object(const WriteJob& job, const Entry& entry) {
  return !entry.is_tensor || job.source.storage_layout_of(entry).is_foreign();
}

/// Reads the small objects on all threads, since a remote store makes each read wait. The result
/// has an item for each entry, which is null unless the entry is such an object.
std::vector<std::unique_ptr<Readable>> read_small_objects(const WriteJob& job) {
  const std::span<const Entry> entries = job.state_dict().entries();
  const Budget& budget = job.source.budget();
  std::vector<std::unique_ptr<Readable>> records(entries.size());
  PerWorker<RecordReader> readers(budget.workers);
  std::vector<ChunkRef> chunks;
  int64_t room = budget.band_bytes * budget.workers;
  for (const Entry& entry : entries) {
    if (!is_copied_as_object(job, entry)) continue;
    const ChunkRef chunk = only_chunk(job, entry);
    if (chunk.chunk().record == kNone) continue;
    const int64_t bytes = job.state_dict().record(chunk.chunk().record).stored.length;
    if (bytes > std::min(room, budget.request_bytes / 16)) continue;
    room -= bytes;
    chunks.push_back(chunk);
  }
  parallel_for(chunks.size(), budget.workers, [&](int worker, size_t i) {
    RecordReader& reader = readers.get(worker, job.source);
    std::unique_ptr<Readable> record = read_whole_record(reader, chunks[i]);
    // One that was unpacked into scratch space would not outlive the reader.
    if (record->memory() != nullptr) {
      records[job.state_dict().position_of(*chunks[i].entry)] = std::move(record);
    }
    reader.drop_scratch();
  });
  return records;
}

}  // namespace

CopyPlan plan_torch_file(const WriteJob& job) {
  CopyPlan plan;
  ArchiveSet archives(plan);
  pickle::Document document;
  Nest nest(document, job.state_dict().entries().size());
  RecordReader reader(job.source);
  std::deque<Archive> objects;
  std::vector<std::unique_ptr<Readable>> small_objects = read_small_objects(job);
  for (const Entry& entry : job.state_dict().entries()) {
    if (!is_copied_as_object(job, entry)) {
      if (is_quantized(entry.dtype)) require_one_scale(job, reader, entry);
      nest.put(entry,
               archives.tensor(document, entry, whole_box(entry.shape),
                               {.dtype = job.dtype(entry),
                                .quantization = job.source.storage_layout_of(entry).quantization}));
      continue;
    }
    const ChunkRef chunk = only_chunk(job, entry);
    std::unique_ptr<Readable> record =
        std::move(small_objects[job.state_dict().position_of(entry)]);
    if (!record) record = read_whole_record(reader, chunk);
    Archive& object = objects.emplace_back(*record);
    archives.adopt_record(object, chunk);
    nest.put(entry, object.root());
    reader.drop_scratch();
  }
  // Backwards, so that each container is there before those inside it.
  const std::span<const EmptyContainer> empty = job.state_dict().empty_containers();
  std::for_each(empty.rbegin(), empty.rend(), [&](const EmptyContainer& one) { nest.put(one); });

  const auto may_have_had_integer_key = [&](const Entry& entry) {
    return job.state_dict().origin_of(entry).has_only_text_keys && has_number_as_name(entry);
  };
  job.warnings.warn_of_keys(Code::text_keys,
                            "DCP spells integer dict keys as text, so an optimizer or scheduler "
                            "will ignore these until you make their keys integers",
                            keys_where(job.state_dict(), may_have_had_integer_key));
  archives.end_file(/*name=*/"", nest.root());
  archives.finish();
  return plan;
}

}  // namespace shardkit::torch_save
