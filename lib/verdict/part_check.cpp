#include <algorithm>
#include <set>

#include "lib/base/gather.hpp"
#include "lib/check/finite.hpp"
#include "lib/check/index_check.hpp"
#include "lib/check/master_weights.hpp"
#include "lib/check/one_save.hpp"
#include "lib/check/replicas.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/registry.hpp"
#include "lib/read/scan.hpp"
#include "lib/verdict/checks.hpp"
#include "lib/verdict/zeros.hpp"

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

void check_replicas(Source& source, std::set<const Entry*> skipped, const SaveCheck& one_save,
                    Findings& findings) {
  // A `mixed-saves` has said already that the counters differ.
  if (one_save.findings.has_errors()) {
    for (const Entry& entry : source.state_dict().entries()) {
      if (entry.agreement == Agreement::counter) skipped.insert(&entry);
    }
  }
  findings.add(compare_replicas(source, skipped));
}

/// `one_save` is what check_one_save() has learnt of the same storage.
void check_data(Source& source, const SaveCheck& one_save, ValidationLevel level,
                Findings& findings) {
  const StateDict& state_dict = source.state_dict();
  for (const uint32_t record : one_save.sound_records) source.set_state(record, RecordState::sound);
  const bool deep = level >= ValidationLevel::deep;
  std::optional<ValueCounts> counted;
  if (level == ValidationLevel::finite) {
    const auto can_read = [&](uint32_t record) { return state_dict.can_read(record); };
    counted = count_before_scan(source, damaged_entries(state_dict, can_read));
  }
  findings.add(scan_records(source, deep ? ScanDepth::every_byte : ScanDepth::headers));
  if (!deep) return;
  const std::set<const Entry*> damaged = damaged_entries(
      state_dict, [&](uint32_t record) { return source.state(record) != RecordState::unchecked; });
  check_replicas(source, damaged, one_save, findings);
  if (level == ValidationLevel::finite) {
    warn_of_zeros(state_dict, check_finite(source, damaged, std::move(counted), findings),
                  findings);
  }
  if (auto warning = source.no_checksum_warning("so that data is not verifiable")) {
    findings.add(std::move(*warning));
  }
}

void check_data(const StateDict& state_dict, const SaveCheck& one_save, ValidationLevel level,
                const Runtime& runtime, Findings& findings) {
  Source source(state_dict, runtime);
  check_data(source, one_save, level, findings);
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
    const std::optional<std::string> refusal = refusal_of([&] {
      const auto whole_file = read_part(location, PartRole::training_state, runtime);
      if (runtime.team->leads()) run_late_checks(*whole_file, of_file);
      check_data(*whole_file, /*one_save=*/{}, level, runtime, of_file);
    });
    if (refusal) findings.add(make_finding(Code::unread, {.file = name, .message = *refusal}));
    for (Finding finding : of_file.errors()) {
      finding.file = name;
      findings.add(std::move(finding));
    }
  }
}

void check_working_copies(const StateDict& stored, const SaveCheck& one_save, ValidationLevel level,
                          const Runtime& runtime, Findings& findings) {
  const StateDict copies = working_copies_of(stored);
  if (copies.entries().empty()) return;
  Findings of_copies;
  check_data(copies, one_save, level, runtime, of_copies);
  for (const Finding& finding : of_copies.errors()) findings.add(finding);
}

void check_unlisted(const StateDict& stored, ValidationLevel level, const Runtime& runtime,
                    Findings& findings) {
  if (stored.unlisted().empty() || broadcast(*runtime.team, findings.has_errors())) return;
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(stored);
  builder.add_entries({stored.unlisted().begin(), stored.unlisted().end()});
  const StateDict unlisted = std::move(builder).finish();
  Findings of_unlisted = check_index(unlisted, runtime);
  if (level != ValidationLevel::metadata) {
    check_data(unlisted, /*one_save=*/{}, std::min(level, ValidationLevel::deep), runtime,
               of_unlisted);
  }
  for (const Finding& finding : of_unlisted.errors()) findings.add(finding);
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

bool holds_no_data(const StateDict& state_dict) {
  if (state_dict.incomplete() || !state_dict.has_data()) return false;
  // A reader reports the tensors that have a shape and no values.
  std::set<std::string_view> valueless;
  for (const IndexFinding& found : state_dict.findings()) {
    if (has_code(found.finding, Code::no_data)) {
      valueless.insert(found.scope.keys.begin(), found.scope.keys.end());
    }
  }
  bool has_tensors = !valueless.empty();
  for (const Entry& entry : state_dict.entries()) {
    if (!entry.is_tensor || valueless.contains(entry.stored_key())) continue;
    if (entry.tensor_bytes() > 0 || entry.unusable()) return false;
    has_tensors = true;
  }
  return has_tensors || state_dict.entries().empty();
}

Findings check_part(const PartView& part, ValidationLevel level, const Runtime& runtime,
                    Source* begun) {
  if (!part.shown) {
    Findings findings;
    findings.add(make_finding(Code::unread, {.message = part.refusal}));
    return findings;
  }
  const StateDict& state_dict = *part.shown;
  Findings findings = check_index(state_dict, runtime);
  if (!state_dict.incomplete()) warn_of_rank_holes(state_dict, findings);
  warn_of_no_data(*part.stored, findings);
  // Where keys are selected, damage in the others does not count, but a file of another save does.
  const bool is_whole = part.stored->entries().size() == state_dict.entries().size();
  if (is_whole) check_unlisted(*part.stored, level, runtime, findings);
  if (level == ValidationLevel::metadata || !state_dict.has_data()) return findings;
  if (runtime.team->leads()) run_late_checks(state_dict, findings);
  const bool deep = level >= ValidationLevel::deep;
  const Comparing comparing = is_whole ? Comparing::everything : Comparing::samples_first;
  const SaveCheck one_save = deep ? check_one_save(*part.stored, comparing, runtime) : SaveCheck();
  findings.add(one_save.findings);
  if (begun != nullptr) {
    check_data(*begun, one_save, level, findings);
  } else {
    check_data(state_dict, one_save, level, runtime, findings);
  }
  if (deep && is_whole && !broadcast(*runtime.team, findings.has_errors())) {
    check_working_copies(*part.stored, one_save, level, runtime, findings);
    check_partly_read_files(state_dict.origin(), level, runtime, findings);
  }
  return findings;
}

}  // namespace shardkit
