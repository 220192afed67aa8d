#include "lib/jobs/validate.hpp"

#include <algorithm>
#include <set>

#include "lib/check/finite.hpp"
#include "lib/check/index_check.hpp"
#include "lib/check/replicas.hpp"
#include "lib/format/registry.hpp"
#include "lib/jobs/against.hpp"
#include "lib/jobs/rank_keys.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/side_files.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

/// The entries whose values cannot be trusted or reached, once the records have been scanned.
std::set<const Entry*> damaged_entries(const Source& source) {
  const Checkpoint& checkpoint = source.checkpoint();
  std::set<const Entry*> damaged;
  for (const Entry& entry : checkpoint.entries()) {
    Findings geometry;
    check_geometry(entry, /*report_gaps=*/true, geometry);
    bool sound = !entry.unusable() && !geometry.has_errors();
    for_each_copy(entry, [&](ChunkRef chunk) {
      const uint32_t record = chunk.chunk().record;
      const bool is_proven =
          record == kNone ? chunk.box().empty() : source.state(record) != RecordState::unchecked;
      if (!is_proven) sound = false;
    });
    if (!sound) damaged.insert(&entry);
  }
  return damaged;
}

/// Trainers keep their optimizer or scheduler in files beside the checkpoint.
void check_side_files(Source& source, ValidationLevel level, Findings& findings) {
  RecordReader reader(source);
  for (const DataFile& file : list_side_files(source.checkpoint())) {
    for (const auto& format : registry().formats)
      format->check_side_file(file, level, reader, findings);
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
  if (runtime.team->leads()) check_side_files(source, level, findings);
  checkpoint.require_unchanged();
}

ValidationReport make_report(const Findings& findings, const ValidateOptions& options) {
  ValidationReport report{.findings = findings.errors(), .totals = findings.totals()};
  for (const Finding& finding : findings.listed()) {
    if (finding.severity != Severity::warning) continue;
    if (std::find(options.ignore.begin(), options.ignore.end(), finding.code) !=
        options.ignore.end()) {
      report.totals.erase(finding.code);
    } else {
      report.findings.push_back(finding);
    }
  }
  report.ok = options.strict ? report.findings.empty() : !findings.has_errors();
  return report;
}

}  // namespace

ValidationReport run_validation(const Checkpoint& checkpoint, const ValidateOptions& options,
                                const Runtime& runtime) {
  Findings findings = check_index(checkpoint, runtime);
  if (!checkpoint.incomplete()) warn_of_rank_holes(checkpoint, findings);
  if (options.against != nullptr) {
    check_against(checkpoint, *options.against, options.allow_partial, runtime, findings);
  }
  if (options.level > ValidationLevel::metadata && checkpoint.has_data()) {
    check_data(checkpoint, options.level, runtime, findings);
  }

  return make_report(findings, options);
}

ValidationReport validate(const Checkpoint& checkpoint, const ValidateOptions& options,
                          const Resources& resources) {
  return run_validation(checkpoint, options, make_runtime(resources, options.team));
}

}  // namespace shardkit
