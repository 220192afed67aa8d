#include "shardkit/inspect.hpp"

#include <algorithm>
#include <map>

#include "lib/check/index_check.hpp"
#include "lib/compare/summary.hpp"
#include "lib/format/registry.hpp"
#include "lib/layout/sharding.hpp"
#include "lib/read/previews.hpp"
#include "lib/text/keys.hpp"

namespace shardkit {
namespace {

bool is_stored(const Checkpoint& checkpoint, const Chunk& chunk) {
  return chunk.record != kNone && checkpoint.computed(chunk.record) == nullptr;
}

ChunkInfo describe_chunk(const Checkpoint& checkpoint, ChunkRef copy) {
  ChunkInfo info{
      .box = copy.box().copy(), .rank = copy.chunk().rank, .is_replica = copy.is_replica()};
  if (!is_stored(checkpoint, copy.chunk())) return info;
  const Record& record = checkpoint.record(copy.chunk().record);
  const DataFile& file = checkpoint.file(record.file);
  info.file = file.name;
  if (!file.synthetic) info.record_offset = record.stored.offset;
  info.record_bytes = record.stored.length;
  return info;
}

EntryDetails details_in_index(const Checkpoint& checkpoint, const Entry& entry,
                              const InspectOptions& options) {
  EntryDetails details{entry};
  details.chunk_count = std::ssize(entry.chunks());
  if (entry.is_tensor) {
    details.bytes = entry.tensor_bytes();
  } else if (!entry.chunks().empty()) {
    details.bytes = checkpoint.stored_bytes(entry.chunks()[0]);
  }
  if (options.chunks) {
    for_each_copy(
        entry, [&](ChunkRef copy) { details.chunks.push_back(describe_chunk(checkpoint, copy)); });
  }
  if (options.sharding) details.sharding = entry.unusable() ? "damaged" : describe_sharding(entry);
  if (options.maps && entry.tensor_bytes() > 0 && !entry.shape.empty()) {
    details.map.emplace(checkpoint, entry.key);
  }
  return details;
}

std::vector<FileUse> list_file_uses(const Checkpoint& checkpoint) {
  std::vector<int64_t> chunk_counts(checkpoint.file_count());
  for (const Entry* entry : checkpoint.with_inputs(checkpoint.entries())) {
    for_each_copy(*entry, [&](ChunkRef copy) {
      if (is_stored(checkpoint, copy.chunk())) {
        ++chunk_counts[checkpoint.record(copy.chunk().record).file];
      }
    });
  }
  // A synthetic file has the name of the real one that it was made from, and counts with it.
  std::map<std::string, FileUse, bool (*)(std::string_view, std::string_view)> by_name(
      natural_less);
  for (uint32_t number = 0; number < checkpoint.file_count(); ++number) {
    const DataFile& file = checkpoint.file(number);
    FileUse& use = by_name[file.name];
    use.name = file.name;
    use.chunks += chunk_counts[number];
    if (file.content && !file.synthetic) use.bytes = file.content->size();
  }
  std::vector<FileUse> uses;
  for (auto& [name, use] : by_name) uses.push_back(std::move(use));
  return uses;
}

/// What has to be read from the records. Each list is by entry, or empty if it was not asked for.
struct ReadDetails {
  std::vector<std::optional<std::string>> previews;
  std::vector<std::optional<std::string>> subclasses;
  std::vector<TensorSummary> summaries;

  void move_into(EntryDetails& details, size_t entry) {
    if (!previews.empty()) details.preview = std::move(previews[entry]);
    if (!subclasses.empty()) details.subclass = std::move(subclasses[entry]);
    if (summaries.empty()) return;
    details.sha256 = std::move(summaries[entry].sha256);
    details.statistics = summaries[entry].statistics;
  }
};

ReadDetails read_details(const Checkpoint& checkpoint, const InspectOptions& options,
                         const Runtime& runtime, Findings& warnings) {
  ReadDetails read;
  if (options.preview_bytes > 0) {
    // Less would not hold even the mark of a value that was cut short.
    constexpr size_t kShortestPreview = 3;
    std::vector<const Entry*> entries;
    for (const Entry& entry : checkpoint.entries()) entries.push_back(&entry);
    read.previews = preview_values(checkpoint, entries,
                                   std::max(options.preview_bytes, kShortestPreview), runtime);
  }
  if (options.subclasses) read.subclasses = find_subclasses(checkpoint, runtime);
  if (options.digests || options.statistics) {
    read.summaries = summarize_tensors(
        checkpoint, {.digests = options.digests, .statistics = options.statistics}, runtime,
        warnings);
  }
  return read;
}

}  // namespace

CheckpointInfo describe(const Checkpoint& checkpoint) {
  return {.path = checkpoint.path(),
          .format = checkpoint.origin().format,
          .likely_writer = checkpoint.origin().likely_writer,
          .world_size = checkpoint.world_size(),
          .key_count = std::ssize(checkpoint.entries()),
          .has_data = checkpoint.has_data(),
          .is_remote = checkpoint.is_remote(),
          .is_compressed = checkpoint.has_zstd(),
          .warnings = opening_warnings(checkpoint),
          .likely_family = registry().models->guess_family(checkpoint)};
}

std::vector<EntryInfo> list_entries(const Checkpoint& checkpoint) {
  if (checkpoint.incomplete()) check_structure(checkpoint, Resources()).require_no_errors();
  return {checkpoint.entries().begin(), checkpoint.entries().end()};
}

Inspection inspect(const Checkpoint& checkpoint, const InspectOptions& options,
                   const Resources& resources) {
  const Runtime runtime{resources};
  const bool reads_every_byte = options.digests || options.statistics;
  const Findings findings = check_index(checkpoint, resources);
  if (checkpoint.entries().empty() || reads_every_byte) findings.require_no_errors();

  Inspection inspection{.errors = findings.errors()};
  Findings warnings;
  ReadDetails read = read_details(checkpoint, options, runtime, warnings);
  inspection.warnings = warnings.listed();
  if (!options.take_entry) inspection.entries.reserve(checkpoint.entries().size());
  for (const Entry& entry : checkpoint.entries()) {
    EntryDetails details = details_in_index(checkpoint, entry, options);
    read.move_into(details, checkpoint.position_of(entry));
    if (options.take_entry) {
      options.take_entry(std::move(details));
    } else {
      inspection.entries.push_back(std::move(details));
    }
  }
  if (options.files) inspection.files = list_file_uses(checkpoint);
  if (options.sharding) {
    inspection.ranks = loads_by_rank(checkpoint.entries(), ranks_of(checkpoint));
  }
  return inspection;
}

}  // namespace shardkit
