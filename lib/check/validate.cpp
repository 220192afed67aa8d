#include "lib/check/validate.hpp"

#include <algorithm>
#include <cmath>

#include "lib/check/index_check.hpp"
#include "lib/check/replicas.hpp"
#include "lib/geometry/box_index.hpp"
#include "lib/model/rank_keys.hpp"
#include "lib/numeric/decode.hpp"
#include "lib/plan/load_plan.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/walk.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

/// The entries whose values cannot be trusted or reached, once the records have been scanned.
std::set<const Entry*> damaged_entries(const Source& source) {
  const Checkpoint& checkpoint = source.checkpoint();
  std::set<const Entry*> damaged;
  for (const Entry& entry : checkpoint.entries) {
    Findings geometry;
    if (entry.is_tensor && !entry.unusable) check_geometry(entry, /*report_gaps=*/true, geometry);
    bool sound = !entry.unusable && !geometry.has_errors();
    for_each_copy(entry, [&](ChunkRef chunk) {
      const uint32_t record = chunk.chunk().record;
      sound = sound && (record == kNone ? chunk.box().empty()
                                        : source.state(record) != RecordState::unchecked);
    });
    if (!sound) damaged.insert(&entry);
  }
  return damaged;
}

struct NonFinite {
  int64_t nans = 0;
  int64_t infinities = 0;
  /// The row-major position of the first of them.
  int64_t first = std::numeric_limits<int64_t>::max();

  void merge(const NonFinite& other) {
    nans += other.nans;
    infinities += other.infinities;
    first = std::min(first, other.first);
  }
};

NonFinite count_non_finite(const Entry& entry, const Tile& tile, std::vector<double>& numbers) {
  const DTypeTraits& traits = traits_of(entry.dtype);
  NonFinite found;
  for (int64_t done = 0; done * traits.bytes < std::ssize(tile.elements); done += kDecodeBlock) {
    decode_numbers(entry.dtype,
                   tile.elements.substr(done * traits.bytes, kDecodeBlock * traits.bytes), numbers);
    for (int64_t i = 0; i < std::ssize(numbers); ++i) {
      if (std::isfinite(numbers[i])) continue;
      if (found.nans + found.infinities == 0) {
        found.first = offset_in(whole_box(entry.shape), row_major_strides(entry.shape),
                                position_in(tile.box, done + i / traits.components));
      }
      ++(std::isnan(numbers[i]) ? found.nans : found.infinities);
    }
  }
  return found;
}

Finding non_finite_finding(const Checkpoint& checkpoint, const Entry& entry,
                           const NonFinite& found) {
  const Box element{position_in(whole_box(entry.shape), found.first), Shape(entry.shape.size(), 1)};
  Finding finding{.code = "non-finite",
                  .key = entry.key,
                  .message = fmt::format("it holds {} NaN and {} Inf, the first at {}",
                                         format_count(found.nans), format_count(found.infinities),
                                         format_shape(element.offsets)),
                  .region = element};
  for (size_t i = 0; i < entry.chunks.size(); ++i) {
    if (!entry.boxes[i].empty() && contains(entry.boxes[i], element))
      finding.file = checkpoint.files[checkpoint.records[entry.chunks[i].record].file].name;
  }
  return finding;
}

void check_finite(Source& source, const std::set<const Entry*>& skipped, Findings& findings) {
  const Checkpoint& checkpoint = source.checkpoint();
  const std::vector<TensorHeader> headers = peek_first_headers(source, skipped);
  std::vector<WalkItem> items;
  for (size_t i = 0; i < headers.size(); ++i) {
    const Entry& entry = checkpoint.entries[i];
    if (!entry.is_tensor || !is_floating(entry.dtype) || skipped.contains(&entry)) continue;
    if (headers[i].foreign_type.empty()) {
      items.push_back({.entry = &entry, .strides = headers[i].view.strides});
    } else {
      findings.add(unreadable_warning(entry, headers[i]));
    }
  }
  std::vector<NonFinite> found(items.size());
  std::vector<std::vector<double>> numbers(source.budget().workers);
  std::mutex mutex;
  ProgressMeter progress(source.runtime(), walk_bytes(source, items));
  const auto take = [&](int worker, const Tile& tile) {
    const NonFinite in_tile = count_non_finite(*items[tile.item].entry, tile, numbers[worker]);
    const std::lock_guard lock(mutex);
    found[tile.item].merge(in_tile);
  };
  walk_tensors(source, items, {.take = take}, progress);

  std::string mine;
  for (NonFinite& counts : found) append(mine, std::exchange(counts, {}));
  source.runtime().team->collect(mine, [&](std::string_view message) {
    ByteReader reader(message, "a message");
    for (NonFinite& counts : found) counts.merge(reader.take<NonFinite>());
  });
  for (size_t i = 0; i < items.size(); ++i) {
    if (found[i].nans + found[i].infinities > 0)
      findings.add(non_finite_finding(checkpoint, *items[i].entry, found[i]));
  }
}

/// Trainers keep their optimizer or scheduler in torch.save files beside the checkpoint.
void check_side_files(Source& source, bool deep, Findings& findings) {
  RecordReader reader(source);
  for (const DataFile& file : list_side_files(source.checkpoint())) {
    if (!file.name.ends_with(".pt") && !file.name.ends_with(".pth") && !file.name.ends_with(".bin"))
      continue;
    if (read_head(*file.content, 4) != "PK\3\4") continue;
    try {
      for (const Checksummed& member : reader.parser().read_contents(*file.content).members) {
        if (deep && member.crc != 0)
          require_crc(reader.crc_of_range(*file.content, member.bytes), member.crc);
      }
    } catch (const Fault& fault) {
      findings.add(
          {.code = fault.code_or("bad-record"), .file = file.name, .message = fault.what()});
    } catch (const Error& error) {
      findings.add({.severity = Severity::warning,
                    .code = "unreadable",
                    .file = file.name,
                    .message = error.what()});
    }
  }
}

void check_data(const Checkpoint& checkpoint, ValidationLevel level, const Runtime& runtime,
                Findings& findings) {
  Source source(checkpoint, runtime);
  const bool deep = level >= ValidationLevel::deep;
  findings.add(scan_records(source, deep ? ScanDepth::every_byte : ScanDepth::headers));
  if (deep) {
    const std::set<const Entry*> damaged = damaged_entries(source);
    findings.add(compare_replicas(source, Severity::warning, damaged));
    if (level == ValidationLevel::finite) check_finite(source, damaged, findings);
    if (auto warning = source.no_checksum_warning("so that data is not verifiable"))
      findings.add(std::move(*warning));
  }
  if (runtime.team->leads()) check_side_files(source, deep, findings);
  checkpoint.folder.store().require_unchanged();
}

void check_against(const Checkpoint& checkpoint, const ValidateOptions& options,
                   Findings& findings) {
  const Findings reference = check_structure(*options.against);
  if (options.against->incomplete && reference.has_errors()) {
    fail("the reference {} cannot be read: {}", printable(options.against->path),
         DamagedError(reference.listed()).what());
  }
  // Keys in a file that was lost are no news.
  if (checkpoint.incomplete && findings.has_errors()) return;
  std::vector<Entry> wanted;
  for (const Entry& entry : options.against->entries) wanted.push_back(make_entry(entry));
  findings.add(make_load_plan(checkpoint.entries, wanted, options.allow_partial).findings);
}

}  // namespace

ValidationReport run_validation(const Checkpoint& checkpoint, const ValidateOptions& options,
                                const Runtime& runtime) {
  Findings findings = check_index(checkpoint);
  if (!checkpoint.incomplete) warn_of_rank_holes(checkpoint, findings);
  if (options.against != nullptr) check_against(checkpoint, options, findings);
  if (options.level > ValidationLevel::metadata && checkpoint.has_data)
    check_data(checkpoint, options.level, runtime, findings);

  ValidationReport report{
      .ok = !findings.has_errors(), .findings = findings.listed(), .totals = findings.totals()};
  std::stable_partition(report.findings.begin(), report.findings.end(),
                        [](const Finding& finding) { return finding.severity == Severity::error; });
  return report;
}

ValidationReport validate(const Checkpoint& checkpoint, const ValidateOptions& options,
                          const Resources& resources) {
  return run_validation(checkpoint, options, Runtime{resources});
}

}  // namespace shardkit
