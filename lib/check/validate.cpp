#include "lib/check/validate.hpp"

#include <algorithm>
#include <set>

#include "lib/check/finite.hpp"
#include "lib/check/replicas.hpp"
#include "lib/model/index_check.hpp"
#include "lib/model/rank_keys.hpp"
#include "lib/model/side_files.hpp"
#include "lib/plan/load_plan.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/read/scan.hpp"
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

/// Trainers keep their optimizer or scheduler in torch.save files beside the checkpoint.
void check_side_files(Source& source, bool deep, Findings& findings) {
  RecordReader reader(source);
  for (const DataFile& file : list_side_files(source.checkpoint())) {
    if (!file.name.ends_with(".pt") && !file.name.ends_with(".pth") &&
        !file.name.ends_with(".bin")) {
      continue;
    }
    const std::string head = read_head(*file.content, std::ssize(kZipMagic));
    if (head != kZipMagic) {
      // Anything else may be the older format, or no torch.save file at all.
      if (kZipMagic.starts_with(head)) {
        findings.add(make_finding(
            Code::truncated_file,
            {.file = file.name, .message = "it has only " + count_of(std::ssize(head), "byte")}));
      } else if (!file.name.ends_with(".bin") &&
                 head.find_first_not_of('\0') == std::string::npos) {
        findings.add(
            make_finding(Code::bad_record, {.file = file.name, .message = "it starts with zeros"}));
      }
      continue;
    }
    try {
      for (const Checksummed& member : reader.parser().read_contents(*file.content).members) {
        if (deep && member.crc != 0) {
          require_crc(reader.crc_of_range(*file.content, member.bytes), member.crc);
        }
      }
    } catch (const Fault& fault) {
      findings.add(make_finding(fault.code_or(Code::bad_record),
                                {.file = file.name, .message = fault.what()}));
    } catch (const Error& error) {
      findings.add(make_finding(Code::unreadable, {.file = file.name, .message = error.what()}));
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
    if (auto warning = source.no_checksum_warning("so that data is not verifiable")) {
      findings.add(std::move(*warning));
    }
  }
  if (runtime.team->leads()) check_side_files(source, deep, findings);
  checkpoint.folder.store().require_unchanged();
}

void check_against(const Checkpoint& checkpoint, const ValidateOptions& options,
                   Findings& findings) {
  const Findings reference = check_structure(*options.against);
  if (options.against->incomplete && reference.has_errors()) {
    throw_cannot_run("the reference {} cannot be read: {}", printable(options.against->path),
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
  if (options.level > ValidationLevel::metadata && checkpoint.has_data) {
    check_data(checkpoint, options.level, runtime, findings);
  }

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
