#include "lib/jobs/steps/part_check.hpp"

#include <algorithm>
#include <set>

#include "lib/base/gather.hpp"
#include "lib/check/finite.hpp"
#include "lib/check/index_check.hpp"
#include "lib/check/replicas.hpp"
#include "lib/format/registry.hpp"
#include "lib/jobs/open.hpp"
#include "lib/jobs/rank_keys.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/read/scan.hpp"

namespace shardkit {
namespace {

/// The entries and inputs whose values cannot be trusted or reached, given which records can.
std::set<const Entry*> damaged_entries(const StateDict& state_dict,
                                       const std::function<bool(uint32_t record)>& is_good) {
  std::set<const Entry*> damaged;
  const auto is_damaged = [&](const Entry& input) { return damaged.contains(&input); };
  for (const Entry* entry : state_dict.with_inputs(state_dict.entries())) {
    Findings geometry;
    check_geometry(*entry, /*report_gaps=*/true, geometry);
    bool sound = !entry->unusable() && !geometry.has_errors();
    for_each_copy(*entry, [&](ChunkRef chunk) {
      const uint32_t record = chunk.chunk().record;
      if (const ComputedRecord* computed = state_dict.computed(record)) {
        if (std::ranges::any_of(computed->inputs, is_damaged)) sound = false;
      } else if (!(record == kNone ? chunk.box().empty() : is_good(record))) {
        sound = false;
      }
    });
    if (!sound) damaged.insert(entry);
  }
  return damaged;
}

void run_late_checks(const StateDict& state_dict, Findings& findings) {
  for (const Origin& origin : state_dict.origins()) {
    for (const LateCheck& check : origin.late_checks) {
      try {
        check.run();
      } catch (const Fault& fault) {
        findings.add(make_finding(fault.code_or(Code::bad_record),
                                  {.file = check.file, .message = fault.what()}));
      }
    }
  }
}

void check_data(const StateDict& state_dict, ValidationLevel level, const Runtime& runtime,
                Findings& findings) {
  if (runtime.team->leads()) run_late_checks(state_dict, findings);
  Source source(state_dict, runtime);
  const bool deep = level >= ValidationLevel::deep;
  std::optional<NonFiniteCounts> counted;
  if (level == ValidationLevel::finite) {
    const auto can_read = [&](uint32_t record) { return state_dict.can_read(record); };
    counted = count_before_scan(source, damaged_entries(state_dict, can_read));
  }
  findings.add(scan_records(source, deep ? ScanDepth::every_byte : ScanDepth::headers));
  if (!deep) return;
  const std::set<const Entry*> damaged = damaged_entries(
      state_dict, [&](uint32_t record) { return source.state(record) != RecordState::unchecked; });
  findings.add(compare_replicas(source, Severity::warning, damaged));
  if (level == ValidationLevel::finite) {
    check_finite(source, damaged, std::move(counted), findings);
  }
  if (auto warning = source.no_checksum_warning("so that data is not verifiable")) {
    findings.add(std::move(*warning));
  }
}

/// What the container of a file shows, where its contents could not be read.
Findings check_container(const Location& location, ValidationLevel level, const Runtime& runtime) {
  Findings findings;
  const DataFile file{.name = location.file, .content = location.folder.open(location.file)};
  if (!file.content) return findings;
  const StateDict nothing =
      StateDictBuilder({.path = location.path, .folder = location.folder}).finish();
  Source source(nothing, runtime);
  RecordReader reader(source);
  try {
    location.format->check_side_file(file, level, reader, findings);
  } catch (const Error&) {
    // The part's own finding says that the file cannot be read.
    runtime.check_cancelled();
  }
  return findings;
}

/// Checks the tensors that lie in a checkpoint's files and are none of its entries.
void check_partly_read_files(const Origin& origin, ValidationLevel level, const Runtime& runtime,
                             Findings& findings) {
  for (const std::string& name : origin.partly_read_files) {
    const Location location{.path = origin.folder.path_of(name),
                            .folder = origin.folder,
                            .file = name,
                            .format = registry().first_with_role(name, FileRole::whole)};
    Findings of_file;
    try {
      const StateDict file = read_checkpoint({&location, 1}, runtime);
      check_data(file, level, runtime, of_file);
    } catch (const Error& error) {
      runtime.check_cancelled();
      findings.add(make_finding(Code::unread, {.file = name, .message = error.what()}));
    }
    for (Finding finding : of_file.errors()) {
      finding.file = name;
      findings.add(std::move(finding));
    }
  }
}

void warn_of_no_data(const StateDict& state_dict, Findings& findings) {
  if (!holds_no_data(state_dict) ||
      findings.totals().contains(make_finding(Code::no_data, {}).code)) {
    return;
  }
  findings.add(make_finding(
      Code::no_data, {.message = state_dict.entries().empty() ? "it has no keys"
                                                              : "all of its tensors are empty"}));
}

}  // namespace

Findings check_part(const Part& part, const OpenPart& open, ValidationLevel level,
                    const Runtime& runtime) {
  const bool is_beside = part.is_one_file && !part.is_main;
  if (!open.selected) {
    Findings findings;
    if (is_beside) {
      // Any zip has CRCs, but another program's need not have the members that a reader expects.
      for (Finding& wrong :
           check_container(part.location, level, runtime).take_out(Code::checksum)) {
        findings.add(std::move(wrong));
      }
    }
    findings.add(make_finding(Code::unread, {.message = open.refusal}));
    return findings;
  }
  const StateDict& state_dict = *open.selected;
  // A broken file beside a checkpoint's own has the codes of its container, which scripts rely on.
  if (part.is_side_file && state_dict.incomplete()) {
    Findings findings = check_container(part.location, ValidationLevel::headers, runtime);
    if (findings.has_errors()) return findings;
  }

  Findings findings = check_index(state_dict, runtime);
  if (!state_dict.incomplete()) warn_of_rank_holes(state_dict, findings);
  warn_of_no_data(*open.stored, findings);
  if (level == ValidationLevel::metadata || !state_dict.has_data()) return findings;
  check_data(state_dict, level, runtime, findings);
  // Where keys are selected, damage in the others does not count.
  const bool is_whole = open.stored->entries().size() == state_dict.entries().size();
  if (level >= ValidationLevel::deep && is_whole &&
      !broadcast(*runtime.team, findings.has_errors())) {
    check_partly_read_files(state_dict.origin(), level, runtime, findings);
  }
  return findings;
}

}  // namespace shardkit
