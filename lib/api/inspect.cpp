#include "shardkit/inspect.hpp"

#include <algorithm>
#include <map>

#include "lib/base/keys.hpp"
#include "lib/check/index_check.hpp"
#include "lib/compare/summary.hpp"
#include "lib/format/registry.hpp"
#include "lib/inventory/checkpoint.hpp"
#include "lib/layout/layout.hpp"
#include "lib/read/previews.hpp"
#include "lib/verdict/keyless_values.hpp"
#include "lib/verdict/other_files.hpp"

namespace shardkit {
namespace {

bool is_stored(const StateDict& state_dict, const Chunk& chunk) {
  return chunk.record != kNone && state_dict.computed(chunk.record) == nullptr;
}

ChunkInfo describe_chunk(const StateDict& state_dict, ChunkRef copy) {
  ChunkInfo info{
      .box = copy.box().copy(), .rank = copy.chunk().rank, .is_replica = copy.is_replica()};
  if (!is_stored(state_dict, copy.chunk())) return info;
  const Record& record = state_dict.record(copy.chunk().record);
  const DataFile& file = state_dict.file(record.file);
  info.file = file.name;
  if (!file.synthetic) info.record_offset = record.stored.offset;
  info.record_bytes = record.stored.length;
  return info;
}

EntryDetails details_in_index(const StateDict& state_dict, const Entry& entry,
                              const InspectOptions& options) {
  EntryDetails details{entry};
  details.role = entry.role;
  details.chunk_count = std::ssize(entry.chunks());
  if (entry.is_tensor) {
    details.bytes = entry.tensor_bytes();
  } else if (!entry.chunks().empty()) {
    details.bytes = state_dict.stored_bytes(entry.chunks()[0]);
  }
  if (options.chunks) {
    for_each_copy(
        entry, [&](ChunkRef copy) { details.chunks.push_back(describe_chunk(state_dict, copy)); });
  }
  if (options.sharding) details.sharding = entry.unusable() ? "damaged" : describe_sharding(entry);
  return details;
}

std::vector<FileUse> list_file_uses(const StateDict& state_dict) {
  std::vector<int64_t> chunk_counts(state_dict.file_count());
  for (const Entry* entry : state_dict.with_inputs(state_dict.entries())) {
    for_each_copy(*entry, [&](ChunkRef copy) {
      if (is_stored(state_dict, copy.chunk())) {
        ++chunk_counts[state_dict.record(copy.chunk().record).file];
      }
    });
  }
  // A synthetic file has the name of the real one that it was made from, and counts with it.
  std::map<std::string, FileUse, bool (*)(std::string_view, std::string_view)> by_name(
      natural_less);
  for (uint32_t number = 0; number < state_dict.file_count(); ++number) {
    const DataFile& file = state_dict.file(number);
    FileUse& use = by_name[file.name];
    use.name = file.name;
    use.chunks += chunk_counts[number];
    if (file.content && !file.synthetic) use.bytes = file.content->size();
  }
  std::vector<FileUse> uses;
  for (auto& [name, use] : by_name) uses.push_back(std::move(use));
  return uses;
}

void move_summary(EntrySummary& summary, EntryDetails& details) {
  details.sha256 = std::move(summary.sha256);
  details.statistics = summary.statistics;
  details.further_sha256 = std::move(summary.further_sha256);
  if (!summary.items) return;
  std::vector<EntryDetails>& items = details.items.emplace();
  for (ItemSummary& item : *summary.items) {
    items.push_back({std::move(item.info)});
    move_summary(item.summary, items.back());
  }
}

/// What has to be read from the records. Each list is empty if it was not asked for.
struct ReadDetails {
  /// One for each entry that has no dims, in reverse. No other entry can have a preview.
  std::vector<std::optional<std::string>> previews;
  // By entry.
  std::vector<std::optional<std::string>> subclasses;
  std::vector<EntrySummary> summaries;

  /// Call it for each entry in turn.
  void move_into(EntryDetails& details, size_t entry) {
    if (!previews.empty() && details.shape.empty()) {
      details.preview = std::move(previews.back());
      previews.pop_back();
    }
    if (!subclasses.empty()) details.subclass = std::move(subclasses[entry]);
    if (!summaries.empty()) move_summary(summaries[entry], details);
  }
};

ReadDetails read_details(const StateDict& state_dict, const InspectOptions& options,
                         const Runtime& runtime, Findings& warnings) {
  ReadDetails read;
  if (options.preview_bytes > 0) {
    // Less would not hold even the mark of a value that was cut short.
    constexpr size_t kShortestPreview = 3;
    std::vector<const Entry*> entries;
    for (const Entry& entry : state_dict.entries()) {
      if (entry.shape.empty()) entries.push_back(&entry);
    }
    read.previews = preview_values(state_dict, entries,
                                   std::max(options.preview_bytes, kShortestPreview), runtime);
    std::ranges::reverse(read.previews);
  }
  if (options.subclasses) read.subclasses = find_subclasses(state_dict, runtime);
  if (options.digests || options.statistics) {
    read.summaries =
        summarize_entries(state_dict,
                          {.digests = options.digests,
                           .statistics = options.statistics,
                           .further_digests = options.digests && options.digests_of_everything},
                          runtime, warnings);
  }
  return read;
}

Inspection inspect_part(const Checkpoint& checkpoint, const Part& part,
                        const InspectOptions& options, const Resources& resources) {
  const std::shared_ptr<const StateDict> shown = checkpoint.readable_view(part).shown;
  const StateDict& state_dict = *shown;
  const Runtime runtime{resources};
  const bool reads_every_byte = options.digests || options.statistics;
  Findings findings = check_index(state_dict, resources);
  findings.edit([&](Finding& finding) { place_in_step(checkpoint.inventory(), part, finding); });
  if (state_dict.entries().empty() || reads_every_byte) findings.require_no_errors();

  Inspection inspection{.errors = findings.errors()};
  Findings warnings;
  ReadDetails read = placing_damage(checkpoint.inventory(), part, [&] {
    return read_details(state_dict, options, runtime, warnings);
  });
  inspection.warnings = warnings.listed();
  if (!options.take_entry) inspection.entries.reserve(state_dict.entries().size());
  for (const Entry& entry : state_dict.entries()) {
    EntryDetails details = details_in_index(state_dict, entry, options);
    if (options.maps && entry.tensor_bytes() > 0 && !entry.shape.empty()) {
      details.map.emplace(checkpoint, entry.key);
    }
    read.move_into(details, state_dict.position_of(entry));
    if (options.take_entry) {
      options.take_entry(std::move(details));
    } else {
      inspection.entries.push_back(std::move(details));
    }
  }
  if (options.files) inspection.files = list_file_uses(state_dict);
  if (options.sharding) {
    inspection.ranks = loads_by_rank(state_dict.entries(), ranks_of(state_dict));
  }
  return inspection;
}

/// Adds the digests of all but the entries of `weights`, which may be null.
void digest_the_rest(const Checkpoint& checkpoint, const Part* weights,
                     const InspectOptions& options, const Resources& resources,
                     Inspection& inspection) {
  const Inventory& step = checkpoint.inventory();
  step.require_all_read();
  const InspectOptions of_part{
      .preview_bytes = options.preview_bytes, .digests = true, .digests_of_everything = true};
  std::vector<OtherFile>& files = inspection.other_files;
  for (const Part& part : step.parts) {
    inspection.parts.push_back({.prefix = part.prefix, .world_size = part.world_size});
    if (names_a_model(checkpoint.options())) continue;
    const PartView view = checkpoint.view(part);
    inspection.parts.back().keyless = keyless_values_of(checkpoint, view);
    if (view.shown && &part != weights) {
      Inspection found = inspect_part(checkpoint, part, of_part, resources);
      inspection.parts.back().entries = std::move(found.entries);
      std::ranges::move(found.warnings, std::back_inserter(inspection.warnings));
    }
    std::ranges::copy(files_beyond_entries(checkpoint, part, view), std::back_inserter(files));
    if (part.is_one_file && part.kind == PartKind::per_rank &&
        part.role == PartRole::training_state) {
      files.push_back(only_file_of(part));
    }
  }
  for (OtherFile& file : files_outside_parts(step)) {
    if (file.role == OtherFileRole::side || !names_wanted_keys(checkpoint.options())) {
      files.push_back(std::move(file));
    }
  }
  for (OtherFile& file : files) file.sha256 = digest_of_file(step, file, Runtime{resources});
}

}  // namespace

CheckpointInfo describe(const Checkpoint& checkpoint, const std::optional<std::string>& key) {
  const Inventory& step = checkpoint.inventory();
  const Part* weights =
      names_a_model(checkpoint.options()) ? &checkpoint.weights() : checkpoint.find_weights();
  CheckpointInfo info{.path = step.path, .format = "step", .unread = step.unread};
  if (!step.profiles.empty()) info.framework = step.profiles[0]->name;
  for (const Part& part : step.parts) {
    info.parts.push_back({.name = part.name,
                          .path = part.location.path,
                          .format = part.format,
                          .bytes = part.bytes,
                          .holds_weights = &part == weights,
                          .is_piece = part.kind == PartKind::piece});
  }
  const Part* part = key ? &checkpoint.part_with_key(*key) : weights;
  if (part == nullptr) return info;

  const PartView view = checkpoint.readable_view(*part);
  const StateDict& state_dict = *view.shown;
  Findings warnings;
  UnmatchedInAll unmatched;
  warn_of_opening(view, unmatched, warnings);
  // The options are meant for the weights, and need not apply to another part that has the key.
  if (part == weights) unmatched.report(warnings);
  info.path = state_dict.path();
  info.format = state_dict.origin().format;
  info.likely_writer = state_dict.origin().likely_writer;
  info.world_size = state_dict.world_size();
  info.key_count = std::ssize(state_dict.entries());
  info.has_data = state_dict.has_data();
  info.is_remote = state_dict.is_remote();
  info.is_compressed = state_dict.has_zstd();
  info.warnings = warnings.listed();
  info.likely_family = registry().models->guess_family(state_dict);
  return info;
}

std::vector<EntryInfo> list_entries(const Checkpoint& checkpoint) {
  const auto state_dict = checkpoint.readable_view(checkpoint.weights()).shown;
  if (state_dict->incomplete()) check_structure(*state_dict, Resources()).require_no_errors();
  return {state_dict->entries().begin(), state_dict->entries().end()};
}

Inspection inspect(const Checkpoint& checkpoint, const InspectOptions& options,
                   const Resources& resources) {
  if (!options.digests || !options.digests_of_everything) {
    return inspect_part(checkpoint, checkpoint.weights(), options, resources);
  }
  const Part* weights =
      names_a_model(checkpoint.options()) ? &checkpoint.weights() : checkpoint.find_weights();
  Inspection inspection;
  if (weights != nullptr) inspection = inspect_part(checkpoint, *weights, options, resources);
  digest_the_rest(checkpoint, weights, options, resources, inspection);
  return inspection;
}

}  // namespace shardkit
