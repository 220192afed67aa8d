#include <algorithm>
#include <deque>

#include "formats/torch_save/archive_set.hpp"
#include "formats/torch_save/nesting.hpp"
#include "formats/torch_save/number_keys.hpp"
#include "formats/torch_save/original_forms.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/format/wrappers.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/record_reader.hpp"

namespace shardkit::torch_save {
namespace {

/// The rule of the framework that saved the source, unless the user has moved the weights already.
const OneFileRule* find_one_file_rule(const StateDict& source) {
  for (const OneFileRule& rule : frameworks().one_file_rules) {
    // A source that is one file is in that form.
    if (source.origin().is_single_file || source.find(rule.beside) == nullptr) continue;
    const auto is_in_place = [&](const Entry& entry) {
      return entry.key == rule.to || entry.key.starts_with(rule.to + ".");
    };
    if (std::ranges::none_of(source.entries(), is_in_place)) return &rule;
  }
  return nullptr;
}

/// Returns whether the rule moves the path.
bool move_weight(const OneFileRule& rule, NestingPath& path) {
  if (path.size() < 2 || path[0].text() != rule.from) return false;
  path[0] = rule.to;
  if (path[1].text().starts_with(rule.without)) {
    path[1] = path[1].text().substr(rule.without.size());
  }
  return true;
}

/// DCP stores no empty dict, and an optimizer that has no state yet does not load without its own.
void add_empty_states(const WriteJob& job, Nest& nest) {
  if (!job.state_dict().origin().has_only_text_keys || job.edits.is_selected) return;
  for (const Entry& entry : job.state_dict().entries()) {
    if (entry.is_tensor || !entry.key.ends_with("param_groups.0.params")) continue;
    NestingPath path = entry.unpack_path();
    if (path.size() < 3 || path.end()[-3].text() != "param_groups") continue;
    path.erase(path.end() - 2, path.end());
    path.back() = "state";
    nest.put(EmptyContainer{.path = std::move(path)});
  }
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
  if (!entry.is_tensor || job.source.storage_layout_of(entry).is_foreign()) return true;
  // The elements of several wrappers can be joined, but not the wrappers.
  return entry.chunks().size() == 1 && keeps_records(job, entry);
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
  OriginalForms originals(job, archives, document);
  const OneFileRule* rule = find_one_file_rule(job.state_dict());
  std::vector<std::string> moved;
  for (const Entry& entry : job.state_dict().entries()) {
    NestingPath path = path_or_key(entry);
    if (rule != nullptr && move_weight(*rule, path)) moved.push_back(entry.stored_key());
    if (!is_copied_as_object(job, entry)) {
      if (is_quantized(entry.dtype)) require_one_scale(job, reader, entry);
      nest.put(entry, path, originals.tensor(entry));
      continue;
    }
    const ChunkRef chunk = only_chunk(job, entry);
    std::unique_ptr<Readable> record =
        std::move(small_objects[job.state_dict().position_of(entry)]);
    if (!record) record = read_whole_record(reader, chunk);
    Archive& object = objects.emplace_back(*record);
    archives.adopt_record(object, chunk);
    nest.put(entry, path, object.root());
    reader.drop_scratch();
  }
  // Backwards, so that each container is there before those inside it.
  const std::span<const EmptyContainer> empty = job.state_dict().empty_containers();
  std::for_each(empty.rbegin(), empty.rend(), [&](const EmptyContainer& one) { nest.put(one); });
  add_empty_states(job, nest);
  if (rule != nullptr) {
    job.key_actions.add(
        FileAction::Kind::rewrite,
        fmt::format("it goes under {}, where its framework looks for the weights", quote(rule->to)),
        std::move(moved));
  }

  restore_number_keys(job, nest, document);
  archives.end_file(/*name=*/"", originals.finish(nest));
  archives.finish();
  return plan;
}

}  // namespace shardkit::torch_save
